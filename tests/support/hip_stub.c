/* A libamdhip64.so with one gfx1201 that runs nothing. It hands each code object and each launch
   to hip_launches.py. Build it with the HIP headers of the Triton that will load it. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <string.h>

void *(*on_load)(const void *image);
void (*on_launch)(void *function, const unsigned *geometry, void *stream, void **arguments);
int pointers_checked; /* Triton asks about a tensor's address, but takes an integer on trust */

static hipError_t properties(hipDeviceProp_t *out, int device) {
  *out = (hipDeviceProp_t){.gcnArchName = "gfx1201", .warpSize = 32, .sharedMemPerBlock = 65536};
  return hipSuccess;
}

static hipError_t load(void **module, const void *image) {
  *module = on_load(image);
  return hipSuccess;
}

static hipError_t function_of(void **function, void *module) {
  *function = module;
  return hipSuccess;
}

static hipError_t function_attribute(int *value, hipFunction_attribute which) {
  *value = which == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return hipSuccess;
}

static hipError_t pointer_attribute(void **on_device, int which, void *pointer) {
  pointers_checked++;
  *on_device = pointer;
  return hipSuccess;
}

static hipError_t launch(void *function, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                         unsigned threads_y, unsigned threads_z, unsigned lds, void *stream,
                         void **arguments) {
  on_launch(function, (unsigned[]){x, y, z, threads_x, threads_y, threads_z, lds}, stream, arguments);
  return hipSuccess;
}

static hipError_t nothing(void) { return hipSuccess; }

hipError_t hipDriverGetVersion(int *version) {
  *version = HIP_VERSION;
  return hipSuccess;
}

hipError_t hipGetProcAddress(const char *name, void **found, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
  *found = strstr(name, "hipGetDeviceProperties")    ? (void *)properties
           : !strcmp(name, "hipModuleLoadDataEx")    ? (void *)load
           : !strcmp(name, "hipModuleGetFunction")   ? (void *)function_of
           : !strcmp(name, "hipFuncGetAttribute")    ? (void *)function_attribute
           : !strcmp(name, "hipPointerGetAttribute") ? (void *)pointer_attribute
           : !strcmp(name, "hipModuleLaunchKernel")  ? (void *)launch
                                                     : (void *)nothing;
  return hipSuccess;
}
