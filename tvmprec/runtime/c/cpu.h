#pragma once

/* Whether the processor has a feature, by its name in /proc/cpuinfo, and the system enables it. */
int rt_cpu_has(const char *feature);

/* How many cores this process may use. */
int rt_usable_cores(void);
