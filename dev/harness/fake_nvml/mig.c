/* MIG: the mode, the profiles, and GPU and compute instances. Errors are those that nvml.h documents.
 *
 * A GPU's state files are `mig_mode` and `mig_pending`, `gi<id>` with "<profile ID> <start> <size>", and
 * `ci<GPU instance>.<id>` with the compute profile's ID. `busy<GPU instance>` stands for a process on that instance, and
 * `busy` for one on the whole GPU. mig.py reads and writes the same files.
 */
#include "fake.h"
#include <signal.h>
#include <unistd.h>

#define INSTANCES 8 /* The IDs of GPU instances start at 1, and those of compute instances at 0. */
#define LENGTH(array) (sizeof(array) / sizeof *(array))

typedef struct {
    unsigned index, size, starts; /* `starts` has a bit for each memory slice at which the profile can begin. */
    nvmlGpuInstanceProfileInfo_t info;
} profile_t;

/* After the ID come P2P, compute slices, instances, processors, five kinds of engine, and MiB. */
static const profile_t A100[] = {
    {0, 1, 0x7f, {19, 0, 1, 7, 14, 1, 0, 0, 0, 0, 4864}},  {7, 1, 0x7f, {20, 0, 1, 1, 14, 1, 1, 0, 1, 1, 4864}},
    {9, 2, 0x55, {15, 0, 1, 4, 14, 1, 1, 0, 0, 0, 9856}},  {1, 2, 0x15, {14, 0, 2, 3, 28, 2, 1, 0, 0, 0, 9856}},
    {2, 4, 0x11, {9, 0, 3, 2, 42, 3, 2, 0, 0, 0, 19968}},  {3, 4, 0x01, {5, 0, 4, 1, 56, 4, 2, 0, 0, 0, 19968}},
    {4, 8, 0x01, {0, 0, 7, 1, 98, 7, 5, 0, 1, 1, 40192}},
}, H100[LENGTH(A100)] = {
    {0, 1, 0x7f, {19, 0, 1, 7, 16, 1, 1, 0, 1, 0, 9984}},  {7, 1, 0x7f, {20, 0, 1, 1, 16, 1, 1, 0, 1, 1, 9984}},
    {9, 2, 0x55, {15, 0, 1, 4, 26, 1, 1, 0, 1, 0, 20096}}, {1, 2, 0x15, {14, 0, 2, 3, 32, 2, 2, 0, 2, 0, 20096}},
    {2, 4, 0x11, {9, 0, 3, 2, 60, 3, 3, 0, 3, 0, 40448}},  {3, 4, 0x01, {5, 0, 4, 1, 64, 4, 4, 0, 4, 0, 40448}},
    {4, 8, 0x01, {0, 0, 7, 1, 132, 8, 7, 0, 7, 1, 81152}},
};
/* By the ID of a compute profile, its compute slices. */
static const unsigned COMPUTE_SLICES[] = {1, 2, 3, 4, 7};

/* Handles of all three kinds are addresses in this table. */
static struct nvmlDevice_st parts[MAX_GPUS][INSTANCES][INSTANCES];

static nvmlDevice_t part(int gpu, unsigned gi, unsigned ci) {
    parts[gpu][gi][ci] = (struct nvmlDevice_st){gpu, 1, gi, ci};
    return &parts[gpu][gi][ci];
}

#define NAME(...) ({ snprintf(name, sizeof name, __VA_ARGS__); name; })
static __thread char name[64];

static void store(int gpu, const char *file, const char *text) {
    char path[PATH_MAX], temporary[PATH_MAX];
    fake_path(path, gpu, file);
    if (!text) return (void)unlink(path);
    FILE *stream = fopen(fake_path(temporary, gpu, "mig.tmp"), "we");
    fputs(text, stream);
    fclose(stream);
    rename(temporary, path);
}

static void store_number(int gpu, const char *file, long long number) {
    char text[32];
    snprintf(text, sizeof text, "%lld", number);
    store(gpu, file, text);
}

/* Each change passes a step just before and just after it takes effect. `mig_steps` counts down to the step at which
 * the caller is killed, or hangs while `mig_frozen` exists and then gets an error. */
static nvmlReturn_t step(int gpu) {
    long long left = fake_number(gpu, "mig_steps", -1);
    if (left < 0) return NVML_SUCCESS;
    store_number(gpu, "mig_steps", left - 1);
    if (left) return NVML_SUCCESS;
    if (fake_number(gpu, "mig_kill", 0)) kill(getpid(), SIGKILL);
    while (fake_number(gpu, "mig_frozen", 0)) usleep(2000);
    return NVML_ERROR_UNKNOWN;
}

static nvmlReturn_t change(int gpu, const char *file, const char *text) {
    TRY(step(gpu));
    store(gpu, file, text);
    return step(gpu);
}

static const profile_t *profiles(int gpu) {
    long long architecture = fake_number(gpu, "architecture", 0);
    return architecture == NVML_DEVICE_ARCH_AMPERE ? A100 : architecture >= NVML_DEVICE_ARCH_HOPPER ? H100 : NULL;
}

#define EACH_PROFILE(gpu) for (const profile_t *first = profiles(gpu), *each = first; each && each < first + LENGTH(A100); each++)
#define EACH(id) for (unsigned id = 0; id < INSTANCES; id++)
#define REQUIRE(condition, error) do { if (!(condition)) return NVML_ERROR_##error; } while (0)

static const profile_t *profile_by_id(int gpu, unsigned id) {
    EACH_PROFILE(gpu) if (each->info.id == id) return each;
    return NULL;
}

static int is_on(int gpu) { return fake_number(gpu, "mig_mode", 0); }
static int is_guest(int gpu) { return fake_number(gpu, "virtualization", 0) == NVML_GPU_VIRTUALIZATION_MODE_VGPU; }

/* The profile of a GPU instance, or NULL if there is no such instance. */
static const profile_t *instance(int gpu, unsigned gi, nvmlGpuInstancePlacement_t *place) {
    char text[64];
    unsigned id;
    if (fake_text(gpu, NAME("gi%u", gi), text, sizeof text)) return NULL;
    sscanf(text, "%u %u %u", &id, &place->start, &place->size);
    return profile_by_id(gpu, id);
}

/* The compute slices of a compute instance, or 0 if there is none. */
static unsigned slices(int gpu, unsigned gi, unsigned ci) {
    long long id = fake_number(gpu, NAME("ci%u.%u", gi, ci), -1);
    return id < 0 ? 0 : COMPUTE_SLICES[id];
}

/* Begins each function that takes the handle of an instance, and sets `self`, `profile` and `place`. */
#define ENTER_PART(handle) \
    nvmlDevice_t self = (nvmlDevice_t)(handle); \
    nvmlGpuInstancePlacement_t place; \
    ENTER_DEVICE(self); \
    REQUIRE(self->is_mig, NOT_SUPPORTED); \
    const profile_t *profile = instance(self->gpu, self->gpu_instance, &place); \
    REQUIRE(profile, INVALID_ARGUMENT)

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    ENTER_DEVICE(device);
    REQUIRE(profiles(device->gpu), NOT_SUPPORTED);
    *current = is_on(device->gpu);
    *pending = fake_number(device->gpu, "mig_pending", *current);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceSetMigMode(nvmlDevice_t device, unsigned mode, nvmlReturn_t *activation) {
    nvmlGpuInstancePlacement_t place;
    ENTER_DEVICE(device);
    int gpu = device->gpu;
    REQUIRE(profiles(gpu) && !is_guest(gpu), NOT_SUPPORTED);
    *activation = NVML_SUCCESS;
    if (mode != is_on(gpu)) {
        if (profiles(gpu) == A100) *activation = NVML_ERROR_RESET_REQUIRED;
        if (fake_number(gpu, "busy", 0)) *activation = NVML_ERROR_IN_USE;
        EACH(gi) if (instance(gpu, gi, &place)) *activation = NVML_ERROR_IN_USE;
    }
    store(gpu, "mig_pending", !*activation ? NULL : mode ? "1" : "0");
    return *activation ? NVML_SUCCESS : change(gpu, "mig_mode", mode ? "1" : "0");
}

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfo(nvmlDevice_t device, unsigned index, nvmlGpuInstanceProfileInfo_t *info) {
    ENTER_DEVICE(device);
    REQUIRE(index < NVML_GPU_INSTANCE_PROFILE_COUNT, INVALID_ARGUMENT);
    EACH_PROFILE(device->gpu) if (each->index == index) return *info = each->info, NVML_SUCCESS;
    return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(nvmlDevice_t device, unsigned id, nvmlGpuInstancePlacement_t *places, unsigned *count) {
    ENTER_DEVICE(device);
    const profile_t *profile = profile_by_id(device->gpu, id);
    REQUIRE(profile, NOT_SUPPORTED);
    *count = 0;
    EACH(start) if (profile->starts >> start & 1) {
        if (places) places[*count] = (nvmlGpuInstancePlacement_t){start, profile->size};
        ++*count;
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceCreateGpuInstanceWithPlacement(nvmlDevice_t device, unsigned id, const nvmlGpuInstancePlacement_t *wanted, nvmlGpuInstance_t *result) {
    char text[64];
    nvmlGpuInstancePlacement_t place;
    ENTER_DEVICE(device);
    unsigned gpu = device->gpu, alike = 0, free = 0;
    const profile_t *profile = profile_by_id(gpu, id), *other;
    REQUIRE(is_on(gpu) && !is_guest(gpu), NOT_SUPPORTED);
    REQUIRE(profile && wanted->start < 8 && profile->starts >> wanted->start & 1 && wanted->size == profile->size, INVALID_ARGUMENT);
    EACH(gi) {
        if ((other = instance(gpu, gi, &place))) {
            REQUIRE(place.start + place.size <= wanted->start || wanted->start + wanted->size <= place.start, INSUFFICIENT_RESOURCES);
            alike += other == profile;
        } else if (!free) free = gi;
    }
    REQUIRE(alike < profile->info.instanceCount, INSUFFICIENT_RESOURCES);
    snprintf(text, sizeof text, "%u %u %u", id, wanted->start, wanted->size);
    *result = (nvmlGpuInstance_t)part(gpu, free, 0);
    return change(gpu, NAME("gi%u", free), text);
}

nvmlReturn_t nvmlGpuInstanceDestroy(nvmlGpuInstance_t handle) {
    ENTER_PART(handle);
    EACH(ci) REQUIRE(!slices(self->gpu, self->gpu_instance, ci), IN_USE);
    return change(self->gpu, NAME("gi%u", self->gpu_instance), NULL);
}

nvmlReturn_t nvmlDeviceGetGpuInstances(nvmlDevice_t device, unsigned id, nvmlGpuInstance_t *handles, unsigned *count) {
    nvmlGpuInstancePlacement_t place;
    ENTER_DEVICE(device);
    const profile_t *profile = profile_by_id(device->gpu, id);
    REQUIRE(is_on(device->gpu), NOT_SUPPORTED);
    REQUIRE(profile, INVALID_ARGUMENT);
    *count = 0;
    EACH(gi) if (instance(device->gpu, gi, &place) == profile) handles[(*count)++] = (nvmlGpuInstance_t)part(device->gpu, gi, 0);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceById(nvmlDevice_t device, unsigned gi, nvmlGpuInstance_t *handle) {
    nvmlGpuInstancePlacement_t place;
    ENTER_DEVICE(device);
    REQUIRE(is_on(device->gpu), NOT_SUPPORTED);
    REQUIRE(instance(device->gpu, gi, &place), NOT_FOUND);
    *handle = (nvmlGpuInstance_t)part(device->gpu, gi, 0);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t handle, nvmlGpuInstanceInfo_t *info) {
    ENTER_PART(handle);
    *info = (nvmlGpuInstanceInfo_t){fake_handle(self->gpu), self->gpu_instance, profile->info.id, place};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfo(nvmlGpuInstance_t handle, unsigned index, unsigned engines, nvmlComputeInstanceProfileInfo_t *info) {
    ENTER_PART(handle);
    REQUIRE(index < NVML_COMPUTE_INSTANCE_PROFILE_COUNT && !engines, INVALID_ARGUMENT);
    REQUIRE(index < LENGTH(COMPUTE_SLICES) && COMPUTE_SLICES[index] <= profile->info.sliceCount, NOT_SUPPORTED);
    unsigned own = COMPUTE_SLICES[index], all = profile->info.sliceCount;
    *info = (nvmlComputeInstanceProfileInfo_t){index, own, all / own, profile->info.multiprocessorCount * own / all};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpuInstanceCreateComputeInstance(nvmlGpuInstance_t handle, unsigned id, nvmlComputeInstance_t *result) {
    char text[16];
    ENTER_PART(handle);
    REQUIRE(id < LENGTH(COMPUTE_SLICES), INVALID_ARGUMENT);
    unsigned used = COMPUTE_SLICES[id], ci = 0;
    EACH(other) used += slices(self->gpu, self->gpu_instance, other);
    REQUIRE(used <= profile->info.sliceCount, INSUFFICIENT_RESOURCES);
    while (slices(self->gpu, self->gpu_instance, ci)) ci++;
    snprintf(text, sizeof text, "%u", id);
    *result = (nvmlComputeInstance_t)part(self->gpu, self->gpu_instance, ci);
    return change(self->gpu, NAME("ci%u.%u", self->gpu_instance, ci), text);
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceById(nvmlGpuInstance_t handle, unsigned ci, nvmlComputeInstance_t *result) {
    ENTER_PART(handle);
    REQUIRE(slices(self->gpu, self->gpu_instance, ci), NOT_FOUND);
    *result = (nvmlComputeInstance_t)part(self->gpu, self->gpu_instance, ci);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlComputeInstanceDestroy(nvmlComputeInstance_t handle) {
    ENTER_PART(handle);
    REQUIRE(slices(self->gpu, self->gpu_instance, self->compute_instance), INVALID_ARGUMENT);
    REQUIRE(!fake_number(self->gpu, NAME("busy%u", self->gpu_instance), 0), IN_USE);
    return change(self->gpu, NAME("ci%u.%u", self->gpu_instance, self->compute_instance), NULL);
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) {
    ENTER_DEVICE(device);
    *count = profiles(device->gpu) ? 7 : 0;
    return NVML_SUCCESS;
}

/* Indexes can have gaps. So that callers meet some, this lists the MIG devices from the last index down. */
nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t *result) {
    nvmlGpuInstancePlacement_t place;
    ENTER_DEVICE(device);
    REQUIRE(index < 7, INVALID_ARGUMENT);
    EACH(gi) if (instance(device->gpu, gi, &place))
        EACH(ci) if (slices(device->gpu, gi, ci) && index++ == 6) return *result = part(device->gpu, gi, ci), NVML_SUCCESS;
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *id) {
    ENTER_PART(device);
    *id = self->gpu_instance;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t device, unsigned *id) {
    ENTER_PART(device);
    *id = self->compute_instance;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t device, nvmlDeviceAttributes_t *attributes) {
    ENTER_PART(device);
    nvmlGpuInstanceProfileInfo_t all = profile->info;
    unsigned own = slices(self->gpu, self->gpu_instance, self->compute_instance);
    *attributes = (nvmlDeviceAttributes_t){all.multiprocessorCount * own / all.sliceCount, all.copyEngineCount,
        all.decoderCount, all.encoderCount, all.jpegCount, all.ofaCount, all.sliceCount, own, all.memorySizeMB};
    return NVML_SUCCESS;
}

/* A new instance with the IDs of an earlier one has its UUID too. */
nvmlReturn_t fake_mig_uuid(nvmlDevice_t device, char *uuid, unsigned size) {
    snprintf(uuid, size, "MIG-%08x-%04x-5000-8000-%012x", device->gpu, device->gpu_instance, device->compute_instance);
    return NVML_SUCCESS;
}

nvmlReturn_t fake_mig_memory(nvmlDevice_t device, nvmlMemory_t *memory) {
    ENTER_PART(device);
    *memory = (nvmlMemory_t){profile->info.memorySizeMB << 20, profile->info.memorySizeMB << 20, 0};
    return NVML_SUCCESS;
}
