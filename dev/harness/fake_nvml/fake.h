/* What the C files of the fake libnvidia-ml.so.1 share.
 *
 * All state is in small text files, in the folder `fake-nvml` beside the library. Each call reads them again, so another
 * process can change them. A file of one GPU is in the subfolder `gpu<index>`. __init__.py writes them.
 */
#define _GNU_SOURCE
#include <limits.h>
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_GPUS 64
#define NO_GPU (-1)

struct nvmlDevice_st {
    int gpu;
    int is_mig;
    unsigned gpu_instance, compute_instance; /* Only for a MIG device. */
};

/* Write the path of a state file into `path`, which has PATH_MAX bytes, and return it. */
char *fake_path(char *path, int gpu, const char *name);
/* Copy a state file's text. The result is NVML_ERROR_NOT_SUPPORTED if there is no such file. */
nvmlReturn_t fake_text(int gpu, const char *name, char *text, unsigned size);
long long fake_number(int gpu, const char *name, long long if_missing);
nvmlDevice_t fake_handle(int gpu);
/* Hang or fail as the state says. Each function begins with ENTER or ENTER_DEVICE. */
nvmlReturn_t fake_enter(const char *function, int gpu);

#define TRY(call) do { nvmlReturn_t code_ = (call); if (code_ != NVML_SUCCESS) return code_; } while (0)
#define ENTER(gpu) TRY(fake_enter(__func__, gpu))
#define ENTER_DEVICE(device) do { if (!(device)) return NVML_ERROR_INVALID_ARGUMENT; ENTER((device)->gpu); } while (0)

/* mig.c answers for the handle of a MIG device. */
__attribute__((weak)) nvmlReturn_t fake_mig_uuid(nvmlDevice_t device, char *uuid, unsigned size);
__attribute__((weak)) nvmlReturn_t fake_mig_memory(nvmlDevice_t device, nvmlMemory_t *memory);
