/* Event sets. The state file `events` only grows, with a line "<gpu> <xid> <GPU instance>" for each XID. */
#include "fake.h"
#include <poll.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

struct nvmlEventSet_st {
    FILE *events;
    int changes;
    /* As with the real library, a set gets only what happens after a GPU was registered. */
    int registered[MAX_GPUS];
    long since[MAX_GPUS];
};

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *result) {
    char path[PATH_MAX];
    ENTER(NO_GPU);
    nvmlEventSet_t set = *result = calloc(1, sizeof *set);
    set->events = fopen(fake_path(path, NO_GPU, "events"), "re");
    set->changes = inotify_init1(IN_CLOEXEC);
    inotify_add_watch(set->changes, path, IN_MODIFY);
    return set->events ? NVML_SUCCESS : NVML_ERROR_UNKNOWN;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
    struct stat file;
    ENTER_DEVICE(device);
    if (types & ~fake_number(device->gpu, "event_types", 0)) return NVML_ERROR_NOT_SUPPORTED;
    fstat(fileno(set->events), &file);
    set->since[device->gpu] = file.st_size;
    set->registered[device->gpu] = !!(types & nvmlEventTypeXidCriticalError);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *data, unsigned milliseconds) {
    char line[256];
    int gpu;
    ENTER(NO_GPU);
    do {
        clearerr(set->events);
        while (fgets(line, sizeof line, set->events)) {
            sscanf(line, "%d %llu %u", &gpu, &data->eventData, &data->gpuInstanceId);
            if (!set->registered[gpu] || ftell(set->events) <= set->since[gpu]) continue;
            data->device = fake_handle(gpu);
            data->eventType = nvmlEventTypeXidCriticalError;
            data->computeInstanceId = data->gpuInstanceId == UINT_MAX ? UINT_MAX : 0;
            return NVML_SUCCESS;
        }
    } while (poll(&(struct pollfd){set->changes, POLLIN}, 1, milliseconds) > 0 && read(set->changes, line, sizeof line) > 0);
    return NVML_ERROR_TIMEOUT;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
    fclose(set->events);
    close(set->changes);
    free(set);
    return NVML_SUCCESS;
}
