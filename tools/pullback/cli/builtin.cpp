#include <pullback/cli/builtin.h>

namespace pb::cli {

std::vector<Command> builtin_commands() { return {}; }

}  // namespace pb::cli
