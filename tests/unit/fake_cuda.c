/* A pretend libcuda with two GPUs. It obeys a mask of indices or UUIDs, and lets a test queue work that fails. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_CONTEXT = 201, GPUS = 2 };

static int count;
static int visible[GPUS];
static intptr_t stack[8]; /* a context is its device's number plus 1 */
static int depth;

int references[GPUS];
int waits[GPUS];
int queued_error[GPUS];
int errors_last;

int cuInit(unsigned flags) {
    if (count) return 0;
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    for (char *entry = strtok(strdup(mask ? mask : "0,1"), ","); entry; entry = strtok(NULL, ",")) {
        int gpu = atoi(strncmp(entry, "GPU-", 4) ? entry : strrchr(entry, '-') + 1);
        if (gpu < 0 || gpu >= GPUS || count == GPUS) break;
        visible[count++] = gpu;
    }
    return count ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *result) {
    *result = count;
    return count ? 0 : NOT_INITIALIZED;
}

int cuDeviceGet(int *device, int index) {
    *device = index;
    return 0;
}

int cuDeviceGetUuid(char uuid[16], int device) {
    memset(uuid, 0, 16);
    uuid[15] = visible[device];
    return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *active = references[device] > 0;
    return 0;
}

int cuDevicePrimaryCtxRetain(intptr_t *context, int device) {
    references[device]++;
    *context = device + 1;
    return 0;
}

int cuDevicePrimaryCtxRelease(int device) {
    references[device]--;
    return 0;
}

int cuCtxPushCurrent_v2(intptr_t context) {
    stack[++depth] = context;
    return 0;
}

int cuCtxPopCurrent_v2(intptr_t *context) {
    *context = stack[depth--];
    return 0;
}

int cuCtxGetCurrent(intptr_t *context) {
    *context = stack[depth];
    return 0;
}

int cuCtxSynchronize(void) {
    if (!depth) return INVALID_CONTEXT;
    int device = stack[depth] - 1;
    int error = queued_error[device];
    waits[device]++;
    if (!errors_last) queued_error[device] = 0;
    return error;
}

int cuGetErrorString(int error, const char **text) {
    *text = "device-side assert triggered";
    return 0;
}
