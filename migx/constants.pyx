"""The enums of `constants.pxd`, importable from Python."""
