#include <pullback/cli/print.h>
#include <pullback/lm/generate.h>
#include <pullback/lm/model_files.h>
#include <pullback/lm/prompt.h>
#include <pullback/lm/record_dataset.h>
#include <pullback/lm/text/unicode.h>
#include <unistd.h>

#include <iostream>
#include <utility>

#include "lm_commands.h"
#include "model_options.h"

namespace pb::cli {
namespace {

struct Generate {
  lm::ModelSource source;
  lm::ChatRequest request;
  std::optional<std::filesystem::path> template_file;
  bool raw = false;
  lm::SamplingOptions sampling;
  Shared shared;

  std::vector<Option> options() {
    return shared.after(model_options(
        source, {option("--prompt", request.prompt, "The user's message; with no chat template, the text to continue"),
                 option("--system", request.system, "A system message"),
                 option("--messages", request.messages, "A JSON file with the conversation so far"),
                 option("--template-vars", request.variables, "Variables for the chat template, as a JSON object"),
                 option("--chat-template", template_file, chat_template_help),
                 option("--raw", raw, "Continue the prompt as it is, with no chat template"),
                 option("--max-tokens", sampling.max_tokens, "Stop after this many tokens"),
                 option("--temperature", sampling.temperature, "0 always takes the likeliest token"),
                 option("--top-p", sampling.top_p, "Draw among the likeliest tokens that reach this probability")}));
  }

  /// None if the prompt is to be continued as it is.
  std::optional<lm::ChatTemplate> choose_template(const lm::ModelFiles& files) const {
    const bool asks_for_chat = request.system || request.messages || request.variables || template_file;
    require<InputError>(!(raw && asks_for_chat),
                        "--raw takes no --system, --messages, --template-vars or --chat-template");
    if (!asks_for_chat) return raw ? std::nullopt : files.own_chat_template();
    std::optional<lm::ChatTemplate> found = open_template(files, template_file);
    require<InputError>(found.has_value(), files.base.path().native(),
                        ": the model has no chat template; give one with --chat-template");
    return found;
  }

  int run(const Program& /*program*/) {
    const TensorOptions options = shared.apply();
    sampling.seed = shared.seed;
    check(sampling);
    const lm::ModelFiles files = open_model(source);
    const std::optional<lm::ChatTemplate> chat = choose_template(files);
    const std::string prompt = chat ? chat_prompt(make_chat(request), *chat) : request.prompt.value_or("");
    const std::vector<lm::Token> ids = chat ? files.base.tokenizer()->encode(prompt, lm::TextKind::chat)
                                            : encode_document(prompt, *files.base.tokenizer());
    lm::Model model = files.load(options);
    if (const auto end = chat ? end_of_turn(*chat, *model.tokenizer) : std::nullopt) model.stop_tokens.push_back(*end);

    // An answer is a text of its own, while a continuation keeps its leading space.
    bool continues = !chat && !prompt.empty();
    const auto decode = [&](std::span<const lm::Token> tokens) {
      return std::exchange(continues, true) ? model.tokenizer->decode_part(tokens) : model.tokenizer->decode(tokens);
    };
    if (shared.json) {
      const std::vector<lm::Token> drawn = generate(model, ids, sampling);
      print_json({{"prompt", lm::valid_utf8(prompt)},
                  {"text", lm::valid_utf8(decode(drawn))},
                  {"ids", std::vector<Index>(drawn.begin(), drawn.end())}});
      return 0;
    }
    lm::Utf8Stream stream;
    const auto show = [&, is_terminal = isatty(STDOUT_FILENO) != 0](std::string_view bytes) {
      const std::string whole = stream.push(bytes);
      std::cout << (is_terminal ? printable(whole) : whole) << std::flush;
      require(std::cout.good(), "cannot write to standard output");
    };
    if (!chat) show(prompt);
    generate(model, ids, sampling, [&](lm::Token token) { show(decode({&token, 1})); });
    print_line(stream.finish());
    return 0;
  }
};

}  // namespace

Command generate_command() { return command<Generate>("generate", "Answer a message, or continue a text"); }

}  // namespace pb::cli
