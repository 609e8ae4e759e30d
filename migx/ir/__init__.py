"""Programs: building, editing, printing, saving and running them."""

from migx.ir.instruction import Instruction
from migx.ir.module import Module
from migx.ir.program import Program
from migx.ir.storage import load, save
from migx.ir.target import Target, get_target, register_target

__all__ = ["Instruction", "Module", "Program", "Target", "get_target", "load", "register_target", "save"]
