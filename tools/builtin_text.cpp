// The assembler includes the text, so a change to it costs no compiling.
#include "builtin_text.h"

asm(".pushsection .rodata\n"
    "pb_builtin_text_begin:\n"
    ".incbin \"" PB_BUILTIN_TEXT
    "\"\n"
    "pb_builtin_text_end:\n"
    ".popsection");

extern "C" [[gnu::visibility("hidden")]] const char pb_builtin_text_begin[], pb_builtin_text_end[];

namespace pb::cli {

std::string_view builtin_text() { return {pb_builtin_text_begin, pb_builtin_text_end}; }

}  // namespace pb::cli
