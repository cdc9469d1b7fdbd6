"""Compile a small CNN for a Snapdragon 8 Gen 3, and run it on Qualcomm's emulator. Needs the `qualcomm` extra."""

from digits import trained

import requant

digits = trained()
compiled = requant.compile(digits.model, digits.calibration, target="htp-sm8650", precision="a16w8")
compiled.save("out/htp")

print(compiled.report)
digits.compare(compiled)
print("The emulator reads the first digit as", compiled.run(digits.evaluation[0], engine="htp").argmax().item())
print("Saved in out/htp")
