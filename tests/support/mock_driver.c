/* Stands in for libcuda.so.1, as far as a build looks at it. Without a VERSION it answers as a toolkit's stub does. */
#ifndef VERSION
#define VERSION 0
#endif

#ifndef CHIPS
#define CHIPS 0 /* compute capabilities, such as 90, 120, then this end mark */
#endif

enum { SUCCESS = 0, STUB_LIBRARY = 34, NO_DEVICE = 100, MAJOR = 75 };

static const int chips[] = {CHIPS};

int cuDriverGetVersion(int *version) {
    *version = VERSION;
    return VERSION ? SUCCESS : STUB_LIBRARY;
}

int cuInit(unsigned flags) { return flags == 0 && chips[0] ? SUCCESS : NO_DEVICE; }

int cuDeviceGetCount(int *count) {
    for (*count = 0; chips[*count];) ++*count;
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == MAJOR ? chips[device] / 10 : chips[device] % 10;
    return SUCCESS;
}
