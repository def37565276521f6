/* Gathers the variables declared __shared__, which cuda_runtime.h tags, so that a launch can poison them. A section
   attribute would be simpler, but GCC before 14 ignores it inside templates. */
SECTIONS {
  .emulator_shared (NOLOAD) : ALIGN(1024) {
    HIDDEN(emulator_static_shared_begin = .);
    *(.bss.*B15emulator_shared*)
    . = ALIGN(16);
    HIDDEN(emulator_static_shared_end = .);
  }
} INSERT BEFORE .bss;
