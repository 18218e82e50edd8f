/* The fake library's state files, its start and end, and what it says about whole GPUs. */
#include "fake.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <unistd.h>

static char folder[PATH_MAX - 256], own_version[64];
static struct nvmlDevice_st handles[MAX_GPUS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int users, control = -1;
/* Like the real library, this one lists the GPUs once, at the first nvmlInit. */
static int listed[MAX_GPUS];
static unsigned count;

__attribute__((constructor)) static void locate(void) {
    Dl_info info;
    char path[PATH_MAX];
    if (!dladdr(handles, &info) || !realpath(info.dli_fname, path)) abort();
    char *name = strrchr(path, '/');
    *name++ = 0;
    sscanf(name, "libnvidia-ml.so.%63s", own_version);
    snprintf(folder, sizeof folder, "%.3000s/fake-nvml", path);
    for (int gpu = 0; gpu < MAX_GPUS; gpu++) handles[gpu].gpu = gpu;
}

char *fake_path(char *path, int gpu, const char *name) {
    if (gpu == NO_GPU) snprintf(path, PATH_MAX, "%s/%s", folder, name);
    else snprintf(path, PATH_MAX, "%s/gpu%d/%s", folder, gpu, name);
    return path;
}

nvmlReturn_t fake_text(int gpu, const char *name, char *text, unsigned size) {
    char path[PATH_MAX];
    int file = open(fake_path(path, gpu, name), O_RDONLY | O_CLOEXEC);
    if (file < 0) return NVML_ERROR_NOT_SUPPORTED;
    ssize_t length = read(file, text, size);
    close(file);
    if (length < 0 || length == size) return NVML_ERROR_INSUFFICIENT_SIZE;
    text[length] = 0;
    return NVML_SUCCESS;
}

long long fake_number(int gpu, const char *name, long long if_missing) {
    char text[32];
    return fake_text(gpu, name, text, sizeof text) ? if_missing : atoll(text);
}

nvmlDevice_t fake_handle(int gpu) { return &handles[gpu]; }

static nvmlReturn_t misbehave(const char *function, int gpu) {
    char name[128];
    snprintf(name, sizeof name, "hang.%s", function);
    while (fake_number(gpu, name, 0) || fake_number(gpu, "hang.all", 0)) usleep(10000);
    snprintf(name, sizeof name, "fail.%s", function);
    return fake_number(gpu, name, fake_number(gpu, "fail.all", NVML_SUCCESS));
}

nvmlReturn_t fake_enter(const char *function, int gpu) {
    if (!users) return NVML_ERROR_UNINITIALIZED;
    TRY(misbehave(function, NO_GPU));
    return gpu == NO_GPU ? NVML_SUCCESS : misbehave(function, gpu);
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    char module[64], path[PATH_MAX];
    TRY(misbehave(__func__, NO_GPU));
    if (fake_text(NO_GPU, "module", module, sizeof module)) return NVML_ERROR_DRIVER_NOT_LOADED;
    if (strcmp(module, own_version)) return NVML_ERROR_LIB_RM_VERSION_MISMATCH;
    pthread_mutex_lock(&lock);
    if (!users++) {
        /* This lock stands for the open /dev/nvidia* nodes, which keep the kernel module and each GPU in use. */
        control = open(fake_path(path, NO_GPU, "control"), O_RDONLY | O_CLOEXEC);
        flock(control, LOCK_SH);
        count = 0;
        for (int gpu = 0; gpu < MAX_GPUS; gpu++)
            if (fake_number(gpu, "bound", 0)) listed[count++] = gpu;
    }
    pthread_mutex_unlock(&lock);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlShutdown(void) {
    if (!users) return NVML_ERROR_UNINITIALIZED;
    pthread_mutex_lock(&lock);
    if (!--users) close(control);
    pthread_mutex_unlock(&lock);
    return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t code) { return code == NVML_ERROR_IN_USE ? "In use by another client" : "Error"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size) {
    ENTER(NO_GPU);
    return fake_text(NO_GPU, "module", version, size);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) {
    ENTER(NO_GPU);
    *version = fake_number(NO_GPU, "cuda", 0);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *result) {
    ENTER(NO_GPU);
    *result = count;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    ENTER(index < count ? listed[index] : NO_GPU);
    if (index >= count) return NVML_ERROR_INVALID_ARGUMENT;
    *device = fake_handle(listed[index]);
    return NVML_SUCCESS;
}

static nvmlReturn_t find(const char *function, const char *name, const char *value, nvmlDevice_t *device) {
    char text[96];
    for (unsigned index = 0; users && index < count; index++)
        if (!fake_text(listed[index], name, text, sizeof text) && !strcasecmp(text, value)) {
            *device = fake_handle(listed[index]);
            return fake_enter(function, listed[index]);
        }
    return users ? NVML_ERROR_NOT_FOUND : NVML_ERROR_UNINITIALIZED;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
    return find(__func__, "uuid", uuid, device);
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *address, nvmlDevice_t *device) {
    return find(__func__, "address", address + (strlen(address) == 16 ? 4 : 0), device);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned size) {
    ENTER_DEVICE(device);
    return device->is_mig ? fake_mig_uuid(device, uuid, size) : fake_text(device->gpu, "uuid", uuid, size);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned size) {
    ENTER_DEVICE(device);
    return fake_text(device->gpu, "name", name, size);
}

#define READ(target, name) do { \
        long long value = fake_number(device->gpu, name, -1); \
        if (value < 0) return NVML_ERROR_NOT_SUPPORTED; \
        target = value; \
    } while (0)
#define GETTER(function, type, target, name) \
    nvmlReturn_t function(nvmlDevice_t device, type *result) { \
        ENTER_DEVICE(device); \
        READ(target, name); \
        return NVML_SUCCESS; \
    }

GETTER(nvmlDeviceGetMinorNumber, unsigned, *result, "minor")
GETTER(nvmlDeviceGetBrand, nvmlBrandType_t, *result, "brand")
GETTER(nvmlDeviceGetArchitecture, nvmlDeviceArchitecture_t, *result, "architecture")
GETTER(nvmlDeviceGetVirtualizationMode, nvmlGpuVirtualizationMode_t, *result, "virtualization")
GETTER(nvmlDeviceGetAddressingMode, nvmlDeviceAddressingMode_t, result->value, "addressing")
GETTER(nvmlDeviceGetSupportedEventTypes, unsigned long long, *result, "event_types")
GETTER(nvmlDeviceGetUtilizationRates, nvmlUtilization_t, result->gpu, "utilization")
GETTER(nvmlDeviceGetPowerUsage, unsigned, *result, "milliwatts")
GETTER(nvmlDeviceGetTemperatureV, nvmlTemperature_t, result->temperature, "celsius")

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned *result) {
    ENTER_DEVICE(device);
    READ(*result, "celsius");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    ENTER_DEVICE(device);
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    READ(memory->total, "memory");
    memory->used = fake_number(device->gpu, "memory_used", 0);
    memory->free = memory->total - memory->used;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    ENTER_DEVICE(device);
    if (device->is_mig) return fake_mig_memory(device, memory);
    memory->used = 0;
    READ(memory->total = memory->free, "memory");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) {
    ENTER_DEVICE(device);
    READ(*major, "compute_major");
    READ(*minor, "compute_minor");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int size, nvmlFieldValue_t *values) {
    ENTER_DEVICE(device);
    for (nvmlFieldValue_t *each = values; each < values + size; each++) {
        int action = each->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION ? fake_number(device->gpu, "recovery", -1) : -1;
        each->nvmlReturn = action < 0 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
        each->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        each->value.uiVal = action < 0 ? 0 : action;
    }
    return NVML_SUCCESS;
}

static nvmlReturn_t pci_info(int gpu, const char *name, nvmlPciInfo_t *pci) {
    char address[32];
    TRY(fake_text(gpu, name, address, sizeof address));
    sscanf(address, "%x:%x:%x", &pci->domain, &pci->bus, &pci->device);
    snprintf(pci->busId, sizeof pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, NVML_DEVICE_PCI_BUS_ID_FMT_ARGS(pci));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    ENTER_DEVICE(device);
    return pci_info(device->gpu, "address", pci);
}

/* The file link<n> has the PCI address at the link's other end. NVSwitches are in the domain ffff. */
static nvmlReturn_t remote(int gpu, unsigned link, nvmlPciInfo_t *pci) {
    char name[32];
    snprintf(name, sizeof name, "link%u", link);
    return pci_info(gpu, name, pci);
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t *active) {
    nvmlPciInfo_t pci;
    ENTER_DEVICE(device);
    if (link >= 18) return NVML_ERROR_INVALID_ARGUMENT;
    *active = NVML_FEATURE_ENABLED;
    return remote(device->gpu, link, &pci);
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link, nvmlPciInfo_t *pci) {
    ENTER_DEVICE(device);
    return remote(device->gpu, link, pci);
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link, nvmlIntNvLinkDeviceType_t *type) {
    nvmlPciInfo_t pci;
    ENTER_DEVICE(device);
    TRY(remote(device->gpu, link, &pci));
    *type = pci.domain == 0xffff ? NVML_NVLINK_DEVICE_TYPE_SWITCH : NVML_NVLINK_DEVICE_TYPE_GPU;
    return NVML_SUCCESS;
}
