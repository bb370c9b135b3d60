/* Stands in for libcuda.so.1, as far as a build looks at it. Without a VERSION it answers as a toolkit's stub does. */
#ifndef VERSION
#define VERSION 0
#endif

enum { SUCCESS = 0, STUB_LIBRARY = 34 };

int cuDriverGetVersion(int *version) {
    *version = VERSION;
    return VERSION ? SUCCESS : STUB_LIBRARY;
}
