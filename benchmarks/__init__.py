"""Commands that print each of requant's figures beside its baseline or bound. Everything runs on one thread."""

import os

# Set before torch, numba and the reference model are imported. Child processes inherit them.
for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"):
    os.environ[variable] = "1"
