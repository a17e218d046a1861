#ifndef KILN_OPS_VERSION_H_
#define KILN_OPS_VERSION_H_

// The release of these headers, for C and C++. Version() and kiln_version() give the library's.
#define KILN_VERSION_MAJOR 0
#define KILN_VERSION_MINOR 2
#define KILN_VERSION_PATCH 0

#endif  // KILN_OPS_VERSION_H_
