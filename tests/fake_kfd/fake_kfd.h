/* A pretend amdkfd driver for LD_PRELOAD: enough for AMD's real ROCr and HIP to start and list devices. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdint.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static inline int fail(int code) {
    errno = code;
    return -1;
}

#pragma GCC visibility push(hidden)

/* Where a path of the driver really is, written to `buffer`. Any other path is returned as it is. */
const char *redirect(const char *path, char buffer[PATH_MAX]);

/* The number in the file whose name is `path` and then `suffix`; 0 if there is none. */
long read_number(const char *path, const char *suffix);

/* Notes the descriptor of /dev/kfd, whose ioctls are then answered. */
void driver_opened(int fd);

#pragma GCC visibility pop
