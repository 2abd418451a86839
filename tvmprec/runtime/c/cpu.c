/* Built for the baseline instruction set, so that it can run on a CPU that the kernels cannot. */
#define _GNU_SOURCE
#include "cpu.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
enum { OSXSAVE_BIT = 27, YMM_STATE = 0x06, ZMM_STATE = 0xe6 };

static const struct {
  const char *name;
  unsigned leaf, subleaf, reg, bit, state;
} features[] = {
    {"abm", 0x80000001, 0, ECX, 5, 0},         {"avx2", 7, 0, EBX, 5, YMM_STATE},
    {"avx512_bf16", 7, 1, EAX, 5, ZMM_STATE},  {"avx512_vnni", 7, 0, ECX, 11, ZMM_STATE},
    {"avx512bw", 7, 0, EBX, 30, ZMM_STATE},    {"avx512cd", 7, 0, EBX, 28, ZMM_STATE},
    {"avx512dq", 7, 0, EBX, 17, ZMM_STATE},    {"avx512f", 7, 0, EBX, 16, ZMM_STATE},
    {"avx512vl", 7, 0, EBX, 31, ZMM_STATE},    {"bmi1", 7, 0, EBX, 3, 0},
    {"bmi2", 7, 0, EBX, 8, 0},                 {"f16c", 1, 0, ECX, 29, YMM_STATE},
    {"fma", 1, 0, ECX, 12, YMM_STATE},         {"movbe", 1, 0, ECX, 22, 0},
};

static int cpuid_bit(unsigned leaf, unsigned subleaf, unsigned reg, unsigned bit) {
  unsigned r[4];
  return __get_cpuid_count(leaf, subleaf, &r[EAX], &r[EBX], &r[ECX], &r[EDX]) && r[reg] >> bit & 1;
}

/* The registers that the system saves when it switches tasks. */
static unsigned saved_state(void) {
  unsigned low = 0, high;
  if (cpuid_bit(1, 0, ECX, OSXSAVE_BIT)) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

int rt_cpu_has(const char *feature) {
  for (size_t i = 0; i < sizeof features / sizeof *features; i++)
    if (!strcmp(features[i].name, feature))
      return cpuid_bit(features[i].leaf, features[i].subleaf, features[i].reg, features[i].bit) &&
             (saved_state() & features[i].state) == features[i].state;
  return 0;
}
#else
#include <sys/auxv.h>

/* Bits of AT_HWCAP, which the headers of an old glibc do not name. */
static const struct {
  const char *name;
  unsigned bit;
} features[] = {{"fphp", 9}, {"asimdhp", 10}, {"asimddp", 20}};

int rt_cpu_has(const char *feature) {
  for (size_t i = 0; i < sizeof features / sizeof *features; i++)
    if (!strcmp(features[i].name, feature)) return getauxval(AT_HWCAP) >> features[i].bit & 1;
  return 0;
}
#endif

/* A container's CPU quota, rounded up. 0 where there is none. */
static long quota_cores(void) {
  long quota = 0, period = 0;
  FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
  if (!file) return 0;
  int limited = fscanf(file, "%ld %ld", &quota, &period) == 2 && period > 0;
  fclose(file);
  return limited ? (quota + period - 1) / period : 0;
}

int rt_usable_cores(void) {
  cpu_set_t set;
  long cores = sched_getaffinity(0, sizeof set, &set) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&set);
  long quota = quota_cores();
  if (quota > 0 && quota < cores) cores = quota;
  return cores > 0 ? (int)cores : 1;
}
