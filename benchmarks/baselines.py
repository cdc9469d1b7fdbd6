"""Recorded figures of other routes to an Ethos-U. Cycles and memory repeat exactly, so they need no new run.

Cycles are Vela 5.2.0's `cycles_total`, an estimate, for batch 1 with the settings in `chips.py`.

The TFLite route is MLPerf Tiny's official int8 .tflite file through Vela: NHWC input, softmax included.

ExecuTorch is `executorch[ethos-u]==1.5.1` with Vela 5.2.0 installed over its own 5.1.0, run as in
`peers/executorch_arm.py`: int8, NCHW input, 32 calibration samples. It cannot compile the autoencoder as it is, so
that figure is with batch norm folded beforehand. Its SQNR is that of its fake-quantized PyTorch model.
"""

TFLITE_CYCLES = {
    "U55": {"ds_cnn": 89_900, "resnet8": 201_747, "mobilenet_v1": 220_870, "autoencoder": 201_184},
    "U85": {"ds_cnn": 53_559, "resnet8": 94_315, "mobilenet_v1": 139_169, "autoencoder": 63_450},
}
TFLITE_SRAM_KIB = {"ds_cnn": 21.7, "resnet8": 50.6, "mobilenet_v1": 72.7, "autoencoder": 0.75}  # On U55.
TFLITE_FLASH_KIB = {"ds_cnn": 30.4, "resnet8": 77.4, "mobilenet_v1": 74.2, "autoencoder": 196.5}

EXECUTORCH_CYCLES = {
    "U55": {
        "ds_cnn": 95_343,
        "resnet8": 248_134,
        "mobilenet_v1": 310_410,
        "autoencoder": 263_824,
        "resnet18": 22_196_308,
    },
    "U85": {
        "ds_cnn": 57_281,
        "resnet8": 112_724,
        "mobilenet_v1": 247_238,
        "autoencoder": 78_390,
        "resnet18": 15_947_387,
        "resnet50": 37_503_138,
        "distilbert": 19_048_560,
        "vit": 225_913_514,
    },
}
EXECUTORCH_SQNR = {
    "ds_cnn": 27.45,
    "resnet8": 13.9,
    "mobilenet_v1": 26.6,
    "autoencoder": 37.15,
    "resnet18": 25.96,
    "resnet50": 22.8,  # On the first 100 samples.
}
# The largest error of its 16-bit tables, in output steps, over the ranges in `tables.py`.
EXECUTORCH_TABLE_ERROR = {"sigmoid": 1.2, "tanh": 3.9, "gelu": 3.8, "exp": 16, "rsqrt": 1397, "reciprocal": 30}
