"""The memory assignment of a program's values for fixed feed layouts, and the run loop that uses it.

The first run with those layouts records the layouts of all values, and the second assigns the memory. This is in
Cython because it dominates the time of small programs.
"""

from migx.arrays cimport create_array_layout
from migx.constants cimport MAX_RANK
from migx.device.buffer_view cimport BufferView
from migx.device.cache_key cimport make_cache_key

import numpy as np

from migx.arrays import Layout
from migx.device import get_active_device
from migx.ops import Concat

cdef enum:
    MAX_SCHEDULE_COUNT = 16

cdef object array_class = np.ndarray


cdef class ScheduledStep:
    """A `Step` with the buffer view of its result and its cached specialized call."""

    cdef object instruction, kernel, device
    cdef tuple input_slots, dead_slots
    cdef Py_ssize_t result_slot
    cdef BufferView result_view
    cdef tuple cached_call  # the key of the most recent input layouts, and the call specialized for them
    cdef bint has_static_layouts  # all inputs are feeds or literals, whose layouts are fixed for this schedule

    def __init__(self, step, BufferView result_view, bint has_static_layouts):
        self.instruction, self.kernel, self.device, self.input_slots, self.result_slot, self.dead_slots = step
        self.result_view, self.has_static_layouts = result_view, has_static_layouts
        self.cached_call = None, None

    cdef run(self, list args, out):
        cached_key, call = self.cached_call
        if self.has_static_layouts and cached_key is not None:
            key = cached_key
        else:
            key = make_cache_key(None, b"", args, ())
        if key is None or key != cached_key:
            op = self.instruction.op
            if key is None or self.kernel != op.run:
                return self.kernel(args)
            call = op.specialize_call(args, out)
            self.cached_call = key, call
        return call(args, out)


cdef class Schedule:
    """The steps of an executable, with their results assigned to buffers.

    Each operator checks that its `out` array fits its result, so data-dependent shapes are slower but still correct.
    """

    cdef list steps  # None until the first `run`, so that layouts that never repeat cost no assignment
    cdef dict layouts  # by instruction, as recorded for the steps and their inputs
    cdef bint has_layout_key  # whether this schedule is only used for feeds with the recorded layouts

    cdef list create_steps(self, list steps):
        views = assign_buffer_views([step.instruction for step in steps], self.layouts)
        computed_slots = {step.result_slot for step in steps}
        return [
            ScheduledStep(step, view, self.has_layout_key and computed_slots.isdisjoint(step.input_slots))
            for step, view in zip(steps, views)
        ]

    cdef run(self, list values, watch):
        cdef dict blocks = {}
        cdef ScheduledStep step
        for step in self.steps:
            args = [values[slot] for slot in step.input_slots]
            out = None if step.result_view is None else step.result_view.create_array(blocks)
            if step.device is None:
                values[step.result_slot] = step.run(args, out)
            else:
                with step.device:
                    values[step.result_slot] = step.run(args, out)
            if watch is not None:
                watch(step.instruction, args, values[step.result_slot])
            for slot in step.dead_slots:
                values[slot] = None


cdef class Runner:
    """Runs a compiled module with the schedule for the layouts of its feeds.

    A subclass implements `validate_feeds`.
    """

    cdef tuple parameter_names
    cdef list steps, constants, returns
    cdef bint may_warn, uses_schedules
    cdef dict schedules

    def __init__(self, parameter_names, list steps, list constants, list returns, bint may_warn, bint uses_schedules):
        """Set up the slots: the feeds come first, then `constants`. `returns` holds (slot, needs_copy) pairs."""
        self.parameter_names = tuple(parameter_names)
        self.steps, self.constants, self.returns = steps, constants, returns
        self.may_warn, self.uses_schedules = may_warn, uses_schedules
        self.schedules = {}

    def run(self, feeds, watch=None):
        cdef Schedule schedule = None
        cdef bytes device_key = get_active_device().key
        cdef list values
        key = None
        if type(feeds) is dict and len(<dict>feeds) == len(self.parameter_names):
            # Feeds whose layouts have a schedule have already passed validation.
            values = [(<dict>feeds).get(name) for name in self.parameter_names]
            schedule = self.schedules.get(make_cache_key(None, device_key, values, ()))
        if schedule is None:
            values = self.validate_feeds(feeds)
            key = make_cache_key(None, device_key, values, ())
            schedule = self.schedules.get(key or device_key)
        values += self.constants
        if schedule is not None and schedule.steps is None:
            schedule.steps = schedule.create_steps(self.steps)
        if schedule is None:
            self.add_schedule(key or device_key, self.run_and_record_layouts(values, watch), key is not None)
        elif self.may_warn:
            with np.errstate(all="ignore"):
                schedule.run(values, watch)
        else:
            schedule.run(values, watch)
        return [copy_value(values[slot]) if needs_copy else values[slot] for slot, needs_copy in self.returns]

    cdef dict run_and_record_layouts(self, list values, watch):
        """Run without a schedule, and return the layout of each array by instruction."""
        cdef dict layouts = {}
        cdef tuple input_slots, dead_slots
        cdef Py_ssize_t index
        for instruction, kernel, device, input_slots, result_slot, dead_slots in self.steps:
            args = [values[slot] for slot in input_slots]
            if device is None:
                values[result_slot] = kernel(args)
            else:
                with device:
                    values[result_slot] = kernel(args)
            record_layout(layouts, instruction, values[result_slot])
            for index, operand in enumerate(<tuple?>instruction.inputs):
                record_layout(layouts, operand, args[index])
            if watch is not None:
                watch(instruction, args, values[result_slot])
            for slot in dead_slots:
                values[slot] = None
        return layouts

    cdef add_schedule(self, key, dict layouts, bint has_layout_key):
        if not self.uses_schedules:
            return
        cdef Schedule schedule = Schedule.__new__(Schedule)
        schedule.layouts, schedule.has_layout_key = layouts, has_layout_key
        if len(self.schedules) >= MAX_SCHEDULE_COUNT:
            self.schedules.pop(next(iter(self.schedules)), None)
        self.schedules[key] = schedule


cdef record_layout(dict layouts, instruction, value):
    """Record the layout of `value`, unless only ONNX Runtime can read that."""
    if instruction not in layouts and isinstance(value, <type>array_class) and value.ndim <= MAX_RANK:
        layouts[instruction] = create_array_layout(value)


cdef copy_value(value):
    return value.copy(order="K") if isinstance(value, np.ndarray) else value


cdef list assign_buffer_views(list instructions, layouts):
    """Return a `BufferView` for the result of each instruction, or None where the operator allocates its own."""
    assignments = {}  # instruction: (block_id, offset, layout)
    block_bytes = {}
    for index, instruction in reversed(list(enumerate(instructions))):
        if instruction in layouts and instruction not in assignments and getattr(instruction.op, "supports_out", False):
            recorded = layouts[instruction]
            block_id = instruction.allocation if isinstance(instruction.allocation, int) else -1 - index
            assignments[instruction] = block_id, 0, Layout.create_dense(recorded.dtype, recorded.shape, recorded.order)
            block_bytes[block_id] = max(block_bytes.get(block_id, 0), recorded.nbytes)
        if isinstance(instruction.op, Concat) and instruction in assignments:
            block_id, concat_offset, concat_layout = assignments[instruction]
            input_layouts = [layouts[operand] for operand in instruction.inputs]
            input_views = instruction.op.compute_input_views(concat_layout, input_layouts)
            for operand, (offset, layout) in zip(instruction.inputs, input_views, strict=True):
                if operand.allocation is instruction:
                    assignments[operand] = block_id, concat_offset + offset, layout
    views = {
        instruction: BufferView(block_id, block_bytes[block_id], offset, layout)
        for instruction, (block_id, offset, layout) in assignments.items()
    }
    return [views.get(instruction) for instruction in instructions]
