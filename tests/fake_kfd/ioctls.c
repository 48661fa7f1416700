/* Answers the ioctls on /dev/kfd that the runtime makes while it starts. Nothing computes. */
#include "fake_kfd.h"

#include <linux/kfd_ioctl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <time.h>

#define MAX_EVENTS 4096
#define BILLION 1000000000L

struct event {
    bool used;
    bool set;
    bool auto_reset;
};

static int driver_fd = -1;
static pid_t driver_owner;
static struct event events[MAX_EVENTS];
static pthread_mutex_t events_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t events_changed = PTHREAD_COND_INITIALIZER;

void driver_opened(int fd) {
    driver_fd = fd;
    driver_owner = getpid();
}

/* Lists the address ranges of each GPU that the process may use. */
static int get_apertures(struct kfd_ioctl_get_process_apertures_new_args *args) {
    struct kfd_process_device_apertures *apertures = (void *)args->kfd_process_device_apertures_ptr;
    unsigned count = 0;
    for (int node = 0;; node++) {
        char name[128];
        char target[PATH_MAX];
        snprintf(name, sizeof name, "/sys/class/kfd/kfd/topology/nodes/%d/gpu_id", node);
        if (access(redirect(name, target), F_OK)) break;
        uint32_t id = read_number(target, "");
        if (!id || read_number(target, ".errno")) continue;
        if (count < args->num_of_nodes) {
            apertures[count] = (struct kfd_process_device_apertures){
                .lds_base = 1ull << 48,
                .lds_limit = (1ull << 48) + UINT32_MAX,
                .scratch_base = 2ull << 48,
                .scratch_limit = (2ull << 48) + UINT32_MAX,
                .gpuvm_base = 0x10000,
                .gpuvm_limit = (1ull << 47) - 1,
                .gpu_id = id,
            };
        }
        count++;
    }
    if (!args->num_of_nodes || count < args->num_of_nodes) args->num_of_nodes = count;
    return 0;
}

static int get_clock_counters(struct kfd_ioctl_get_clock_counters_args *args) {
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    args->system_clock_counter = now.tv_sec * BILLION + now.tv_nsec;
    args->gpu_clock_counter = args->system_clock_counter;
    args->cpu_clock_counter = args->system_clock_counter;
    args->system_clock_freq = BILLION;
    return 0;
}

static int create_event(struct kfd_ioctl_create_event_args *args) {
    unsigned id = 1;
    pthread_mutex_lock(&events_lock);
    while (id < MAX_EVENTS && events[id].used) id++;
    if (id < MAX_EVENTS) events[id] = (struct event){.used = true, .auto_reset = args->auto_reset};
    pthread_mutex_unlock(&events_lock);
    args->event_id = id;
    args->event_slot_index = id;
    args->event_trigger_data = id;
    return id < MAX_EVENTS ? 0 : fail(ENOSPC);
}

static int change_event(const uint32_t *id, bool used, bool set) {
    pthread_mutex_lock(&events_lock);
    events[*id % MAX_EVENTS].used = used;
    events[*id % MAX_EVENTS].set = set;
    pthread_cond_broadcast(&events_changed);
    pthread_mutex_unlock(&events_lock);
    return 0;
}

/* Whether the wait is over. If so, this resets the events that reset themselves. Call it with the lock held. */
static bool take_events(const struct kfd_ioctl_wait_events_args *args) {
    struct kfd_event_data *wanted = (void *)args->events_ptr;
    unsigned set = 0;
    for (unsigned i = 0; i < args->num_events; i++) set += events[wanted[i].event_id % MAX_EVENTS].set;
    if (set < (args->wait_for_all ? args->num_events : 1)) return false;
    for (unsigned i = 0; i < args->num_events; i++) {
        struct event *event = &events[wanted[i].event_id % MAX_EVENTS];
        if (event->auto_reset) event->set = false;
    }
    return true;
}

static int wait_events(struct kfd_ioctl_wait_events_args *args) {
    struct timespec end;
    clock_gettime(CLOCK_REALTIME, &end);
    long nanoseconds = end.tv_nsec + args->timeout % 1000 * 1000000L;
    end.tv_sec += args->timeout / 1000 + nanoseconds / BILLION;
    end.tv_nsec = nanoseconds % BILLION;

    pthread_mutex_lock(&events_lock);
    bool complete = take_events(args);
    while (!complete && !pthread_cond_timedwait(&events_changed, &events_lock, &end)) complete = take_events(args);
    pthread_mutex_unlock(&events_lock);
    args->wait_result = complete ? KFD_IOC_WAIT_RESULT_COMPLETE : KFD_IOC_WAIT_RESULT_TIMEOUT;
    return 0;
}

static int answer(unsigned number, void *argument) {
    static _Atomic uint64_t handles;
    if (getpid() != driver_owner) return fail(EBADF); /* a fork cannot use its parent's descriptor */
    switch (number) {
    case _IOC_NR(AMDKFD_IOC_GET_VERSION):
        *(struct kfd_ioctl_get_version_args *)argument = (struct kfd_ioctl_get_version_args){1, 11};
        return 0;
    case _IOC_NR(AMDKFD_IOC_GET_PROCESS_APERTURES_NEW):
        return get_apertures(argument);
    case _IOC_NR(AMDKFD_IOC_GET_CLOCK_COUNTERS):
        return get_clock_counters(argument);
    case _IOC_NR(AMDKFD_IOC_ALLOC_MEMORY_OF_GPU): {
        struct kfd_ioctl_alloc_memory_of_gpu_args *args = argument;
        args->handle = (uint64_t)args->gpu_id << 32 | ++handles;
        args->mmap_offset = 0;
        return 0;
    }
    case _IOC_NR(AMDKFD_IOC_MAP_MEMORY_TO_GPU):
    case _IOC_NR(AMDKFD_IOC_UNMAP_MEMORY_FROM_GPU): {
        struct kfd_ioctl_map_memory_to_gpu_args *args = argument;
        args->n_success = args->n_devices;
        return 0;
    }
    case _IOC_NR(AMDKFD_IOC_SET_XNACK_MODE): {
        struct kfd_ioctl_set_xnack_mode_args *args = argument;
        if (args->xnack_enabled < 0) args->xnack_enabled = 0;
        return 0;
    }
    case _IOC_NR(AMDKFD_IOC_GET_TILE_CONFIG): {
        struct kfd_ioctl_get_tile_config_args *args = argument;
        args->num_tile_configs = 0;
        args->num_macro_tile_configs = 0;
        return 0;
    }
    case _IOC_NR(AMDKFD_IOC_CREATE_EVENT):
        return create_event(argument);
    case _IOC_NR(AMDKFD_IOC_DESTROY_EVENT):
        return change_event(argument, false, false);
    case _IOC_NR(AMDKFD_IOC_SET_EVENT):
        return change_event(argument, true, true);
    case _IOC_NR(AMDKFD_IOC_RESET_EVENT):
        return change_event(argument, true, false);
    case _IOC_NR(AMDKFD_IOC_WAIT_EVENTS):
        return wait_events(argument);
    case _IOC_NR(AMDKFD_IOC_ACQUIRE_VM):
    case _IOC_NR(AMDKFD_IOC_SET_MEMORY_POLICY):
    case _IOC_NR(AMDKFD_IOC_FREE_MEMORY_OF_GPU):
    case _IOC_NR(AMDKFD_IOC_SET_SCRATCH_BACKING_VA):
    case _IOC_NR(AMDKFD_IOC_SET_TRAP_HANDLER):
    case _IOC_NR(AMDKFD_IOC_SVM):
        return 0;
    default:
        return fail(EINVAL); /* this includes CREATE_QUEUE, so that submitted work fails and does not hang */
    }
}

int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (fd != driver_fd || _IOC_TYPE(request) != AMDKFD_IOCTL_BASE) return REAL(ioctl)(fd, request, argument);
    return answer(_IOC_NR(request), argument);
}
