/* The firmware's side of denoiser.py. Build it with the model.c which that saves, and with Arm's core driver. */
#include <string.h>

#include "ethosu_driver.h"
#include "model.h"

static uint8_t arena[MODEL_ARENA_SIZE] __attribute__((aligned(MODEL_ALIGNMENT)));
static uint8_t state[MODEL_STATE_SIZE] __attribute__((aligned(MODEL_ALIGNMENT)));
static const struct model_memory memory = {.arena = arena, .state = state};

/* Call it before each recording. */
enum model_status denoiser_start(void)
{
    return model_reset(&memory);
}

/* Call it with each MODEL_INPUT_0_ELEMENTS samples from the microphone. `cleaned` gets as many, and may be `heard`. */
enum model_status denoiser_frame(struct ethosu_driver *driver, const int16_t *heard, int16_t *cleaned)
{
    memcpy(model_data(&memory, &model_inputs[0]), heard, MODEL_INPUT_0_SIZE);
    enum model_status status = model_invoke(driver, &memory);
    if (status == MODEL_OK) {
        memcpy(cleaned, model_data(&memory, &model_outputs[0]), MODEL_OUTPUT_0_SIZE);
    }
    return status;
}
