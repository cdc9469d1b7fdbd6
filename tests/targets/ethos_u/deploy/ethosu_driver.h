/* The one call that model.c makes into Arm's core driver. The double's driver is a function that stands in for it. */
#include <stddef.h>
#include <stdint.h>

struct ethosu_driver {
    int (*run)(const void *commands, int size, const uint64_t *addresses, const size_t *sizes, int count);
};

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *commands, const int size, uint64_t *const addresses,
                     const size_t *sizes, const int count, void *user);
