"""Compile a small CNN for an Ethos-U55, and print its accuracy, cycles and memory."""

from digits import trained

import requant

digits = trained()
compiled = requant.compile(digits.model, digits.calibration, target="ethos-u55-128", evaluation=digits.evaluation)
compiled.save("out/ethos-u")

print(compiled.report)
digits.compare(compiled)
print("Saved in out/ethos-u")
