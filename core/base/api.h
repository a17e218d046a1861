#ifndef KILN_CORE_BASE_API_H_
#define KILN_CORE_BASE_API_H_

// Marks what the shared library exports; everything else is hidden. It goes on each public function
// that a source file defines. It goes on a whole class only if the class is a template or has
// virtual functions, whose type information a program must share with the library. A C function
// that is defined inside a namespace needs it there too, since GCC does not carry it over.
#define KILN_API __attribute__((visibility("default")))

#endif  // KILN_CORE_BASE_API_H_
