"""The fields of the tables of tosa.fbs, in order. A union takes two."""

from enum import IntEnum

File = IntEnum("File", "VERSION REGIONS SOFTWARE_VERSION COMPATIBILITY", start=0)
Version = IntEnum("Version", "MAJOR MINOR PATCH DRAFT", start=0)
Compatibility = IntEnum("Compatibility", "MIN_READER_VERSION", start=0)
Region = IntEnum("Region", "NAME BLOCKS", start=0)
Block = IntEnum("Block", "NAME OPERATORS TENSORS INPUTS OUTPUTS SHAPES", start=0)
Operator = IntEnum("Operator", "OP ATTRIBUTE_TYPE ATTRIBUTE INPUTS OUTPUTS", start=0)
Tensor = IntEnum("Tensor", "NAME SHAPE TYPE DATA", start=0)
Shape = IntEnum("Shape", "NAME RANK DATA", start=0)
