/* Sends the driver's files to $FAKEKFD_ROOT, which is laid out as ORTROCM_SYSROOT is.
 *
 * A file PATH.errno beside PATH holds the errno with which PATH is refused: EPERM for a device cgroup.
 */
#include "fake_kfd.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *after(const char *path, const char *prefix) {
    return strncmp(path, prefix, strlen(prefix)) ? NULL : path + strlen(prefix);
}

const char *redirect(const char *path, char buffer[PATH_MAX]) {
    if (!path || *path != '/') return path;
    const char *root = getenv("FAKEKFD_ROOT");
    if (!root) return path;

    const char *in_kfd = after(path, "/sys/devices/virtual/kfd");
    if (!in_kfd) in_kfd = after(path, "/sys/class/kfd");
    if (in_kfd) {
        snprintf(buffer, PATH_MAX, "%s/sys/class/kfd%s", root, in_kfd);
        return buffer;
    }
    if (!strcmp(path, "/dev/kfd") || after(path, "/dev/dri") || after(path, "/sys/module/amdgpu")) {
        snprintf(buffer, PATH_MAX, "%s%s", root, path);
        return buffer;
    }
    return path;
}

long read_number(const char *path, const char *suffix) {
    char name[PATH_MAX + 16];
    snprintf(name, sizeof name, "%s%s", path, suffix);
    FILE *file = REAL(fopen)(name, "r");
    if (!file) return 0;
    long value;
    if (fscanf(file, "%ld", &value) != 1) value = 0;
    fclose(file);
    return value;
}

int open(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = va_arg(arguments, mode_t);
    va_end(arguments);

    char target[PATH_MAX];
    if (redirect(path, target) == path) return REAL(open)(path, flags, mode);
    int refusal = read_number(target, ".errno");
    if (refusal) return fail(refusal);
    int fd = REAL(open)(target, flags, mode);
    if (fd < 0 || !after(path, "/dev/") || flags & O_DIRECTORY) return fd;

    /* /dev/zero stands in for a device, so that each mmap of it gives fresh memory. */
    close(fd);
    fd = REAL(open)("/dev/zero", flags);
    if (!strcmp(path, "/dev/kfd")) driver_opened(fd);
    return fd;
}
int open64(const char *, int, ...) __attribute__((alias("open")));

static ssize_t refuse_read(void *code, char *buffer, size_t size) {
    return fail((intptr_t)code);
}

FILE *fopen(const char *path, const char *mode) {
    char target[PATH_MAX];
    if (redirect(path, target) == path) return REAL(fopen)(path, mode);
    intptr_t refusal = read_number(target, ".errno");
    if (!refusal) return REAL(fopen)(target, mode);
    /* In sysfs it is the read that fails, and libhsakmt relies on that. */
    return fopencookie((void *)refusal, mode, (cookie_io_functions_t){.read = refuse_read});
}
FILE *fopen64(const char *, const char *) __attribute__((alias("fopen")));

DIR *opendir(const char *path) {
    char target[PATH_MAX];
    return REAL(opendir)(redirect(path, target));
}

/* The calls of libdrm that the runtime makes while it starts. */

int drmOpenRender(int minor) {
    char path[64];
    snprintf(path, sizeof path, "/dev/dri/renderD%d", minor);
    return open(path, O_RDWR | O_CLOEXEC);
}

int amdgpu_device_initialize(int fd, uint32_t *major, uint32_t *minor, void **device) {
    *major = 3;
    *minor = 57;
    *device = (void *)(intptr_t)fcntl(fd, F_DUPFD_CLOEXEC, 3);
    return 0;
}

int amdgpu_device_deinitialize(void *device) {
    return close((intptr_t)device);
}

int amdgpu_device_get_fd(void *device) {
    return (intptr_t)device;
}

const char *amdgpu_get_marketing_name(void *device) {
    return "Pretend AMD GPU";
}

int amdgpu_query_gpu_info(void *device, uint32_t *info) {
    memset(info, 0, 16 * sizeof *info);
    info[3] = 141; /* family_id is AMDGPU_FAMILY_AI */
    return 0;
}
