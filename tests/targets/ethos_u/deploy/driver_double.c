#include "ethosu_driver.h"

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *commands, const int size, uint64_t *const addresses,
                     const size_t *sizes, const int count, void *user)
{
    (void)user;
    return driver->run(commands, size, addresses, sizes, count);
}
