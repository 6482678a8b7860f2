// What the program adds to the frame in pullback/cli: everything about language models.
#pragma once

#include <pullback/cli/program.h>

namespace pb::cli {

Command train_command();
Command finetune_command();
Command eval_command();
Command generate_command();
Command merge_command();
Command probe_command();

}  // namespace pb::cli
