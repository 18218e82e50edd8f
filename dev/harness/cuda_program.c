/* Runs a kernel on every GPU that CUDA shows, and prints each one's UUID. It needs only a C compiler: it loads the
 * driver API by name, and the driver compiles the PTX. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

enum { THREADS = 64 };

/* Each thread stores the square of its index. */
static const char PTX[] =
    ".version 6.0\n"
    ".target sm_50\n"
    ".address_size 64\n"
    ".visible .entry squares(.param .u64 results) {\n"
    "  .reg .u32 index, square;\n"
    "  .reg .u64 place;\n"
    "  ld.param.u64 place, [results];\n"
    "  cvta.to.global.u64 place, place;\n"
    "  mov.u32 index, %tid.x;\n"
    "  mul.lo.u32 square, index, index;\n"
    "  mad.wide.u32 place, index, 4, place;\n"
    "  st.global.u32 [place], square;\n"
    "  ret;\n"
    "}\n";

static void *cuda;

static void *function(const char *name) {
  void *found = dlsym(cuda, name);
  if (!found) printf("%s\n", dlerror()), exit(2);
  return found;
}

#define CALL(name, types, ...)                                    \
  do {                                                            \
    int code = ((int(*) types)function(#name))(__VA_ARGS__);      \
    if (code) printf(#name " returned %d\n", code), exit(1);      \
  } while (0)

static void run_on(int ordinal) {
  int device;
  unsigned char uuid[16];
  unsigned results[THREADS];
  unsigned long long memory;
  void *context, *module, *kernel, *arguments[] = {&memory};
  CALL(cuDeviceGet, (int *, int), &device, ordinal);
  CALL(cuDeviceGetUuid_v2, (void *, int), uuid, device);
  CALL(cuDevicePrimaryCtxRetain, (void **, int), &context, device);
  CALL(cuCtxSetCurrent, (void *), context);
  CALL(cuModuleLoadData, (void **, const void *), &module, PTX);
  CALL(cuModuleGetFunction, (void **, void *, const char *), &kernel, module, "squares");
  CALL(cuMemAlloc_v2, (unsigned long long *, size_t), &memory, sizeof results);
  CALL(cuLaunchKernel, (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **),
       kernel, 1, 1, 1, THREADS, 1, 1, 0, NULL, arguments, NULL);
  CALL(cuMemcpyDtoH_v2, (void *, unsigned long long, size_t), results, memory, sizeof results);
  for (unsigned i = 0; i < THREADS; i++)
    if (results[i] != i * i) printf("thread %u stored %u\n", i, results[i]), exit(1);
  printf("ran on ");
  for (int i = 0; i < 16; i++) printf(i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", uuid[i]);
  printf("\n");
}

int main(void) {
  int count;
  if (!(cuda = dlopen("libcuda.so.1", RTLD_NOW))) return printf("%s\n", dlerror()), 2;
  printf("loaded libcuda.so.1\n");
  CALL(cuInit, (unsigned), 0);
  CALL(cuDeviceGetCount, (int *), &count);
  for (int ordinal = 0; ordinal < count; ordinal++) run_on(ordinal);
  return 0;
}
