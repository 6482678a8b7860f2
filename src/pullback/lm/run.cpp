#include <pullback/core/settings.h>
#include <pullback/lm/loss_curve.h>
#include <pullback/lm/presets.h>
#include <pullback/lm/run.h>
#include <pullback/lm/text_files.h>

#include <cerrno>
#include <charconv>
#include <cmath>

// NOLINTBEGIN(bugprone-unchecked-optional-access): `completed` fills the settings before anything reads them.
namespace pb::lm {
namespace {

namespace fs = std::filesystem;

/// With no --val, this share of the tokens is held out, up to a number of rows that is quick to score.
constexpr double default_val_share = 0.05;
constexpr Index default_val_rows = 1024;

template <class T>
void set_default(std::optional<T>& setting, std::type_identity_t<T> value) {
  if (!setting) setting = std::move(value);
}

std::optional<double> as_number(std::string_view word) {
  double value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  return error == std::errc() && end == word.data() + word.size() ? std::optional(value) : std::nullopt;
}

std::string json_number(double value) { return std::isfinite(value) ? to_string(value) : "null"; }

/// All but the steps and the warm-up, which may depend on the data.
RunSettings completed(RunSettings s, const RunFolder& folder, bool resume) {
  s.check();
  require<InputError>(!s.steps || !s.epochs, "give --steps or --epochs, not both");
  if (resume) s.inherit(RunSettings::load(folder.settings()));
  set_default(s.preset, "tiny");
  const Preset& p = preset(*s.preset);
  std::string layers = comma_separated(p.model.layers);
  std::erase(layers, ' ');
  set_default(s.layers, layers);
  set_default(s.batch, p.batch);
  set_default(s.accumulate, 1);
  set_default(s.seq_len, p.model.context);
  set_default(s.lr, p.lr);
  set_default(s.weight_decay, TrainOptions().weight_decay);
  set_default(s.clip, TrainOptions().clip_norm);
  set_default(s.seed, 0);
  set_default(s.save_every, p.save_every);
  set_default(s.recompute, false);
  set_default(s.deterministic, deterministic());
  if (!s.device) s.device = s.dtype == DType::fp64 ? Device::cpu : default_device();
  set_default(s.dtype, s.device == Device::cuda ? DType::bf16 : DType::fp32);
  require<InputError>(is_float(*s.dtype), "--dtype must be fp64, fp32 or bf16; got ", *s.dtype);
  if (s.device == Device::cuda) {
    require<InputError>(s.dtype != DType::fp64, "--dtype fp64 runs only on the CPU; use --device cpu");
    require<InputError>(has_cuda(), "--device cuda: there is no usable GPU: ", why_no_cuda());
  }
  return s;
}

/// The default text may differ from one build to the next, so a run keeps the one that it began with.
bool has_own_text(const RunFolder& folder, const RunOptions& options) {
  std::error_code ignored;
  return options.resume && fs::exists(folder.default_text(), ignored);
}

/// A resumed run takes its checkpoint's tokenizer, so the folder that it came from need not exist any more.
std::shared_ptr<const Tokenizer> choose_tokenizer(RunSettings& s, const RunFolder& folder, bool resume) {
  std::shared_ptr<const Tokenizer> kept;
  if (std::error_code ignored; resume && fs::exists(folder.checkpoint(), ignored)) {
    kept = Checkpoint(folder.path()).tokenizer();
    if (s.tokenizer == RunSettings::load(folder.settings()).tokenizer) return kept;
  }
  if (!s.tokenizer) return std::make_shared<ByteTokenizer>();
  require<InputError>(!s.tokenizer->empty(), "--tokenizer must name a folder");
  std::shared_ptr<const Tokenizer> given = load_tokenizer(*s.tokenizer);
  require<InputError>(!kept || kept->definition() == given->definition(), "--tokenizer: ", *s.tokenizer,
                      " differs from the tokenizer that the run began with");
  s.tokenizer = fs::absolute(*s.tokenizer).string();
  return given;
}

Model make_model(const RunSettings& s, std::shared_ptr<const Tokenizer> tokenizer) {
  DecoderConfig config = preset(*s.preset).model;
  config.vocabulary = std::max(config.vocabulary, round_up(tokenizer->size(), 8));  // rows of logits stay aligned
  config.context = *s.seq_len;
  config.layers = {""};
  for (const char c : *s.layers) {
    if (c == ',') config.layers.emplace_back();
    if (c != ',' && c != ' ') config.layers.back() += c;
  }
  const Scoped seeded(generator(), Generator{*s.seed});
  return {{config, {*s.dtype, *s.device}}, std::move(tokenizer)};
}

}  // namespace

std::string to_json(const StepRecord& r) {
  return text("{\"step\":", r.step, ",\"loss\":", json_number(r.loss), ",\"grad_norm\":", json_number(r.grad_norm),
              ",\"lr\":", json_number(r.lr), ",\"tokens\":", r.tokens,
              ",\"tokens_per_s\":", convert<Index>(static_cast<double>(r.tokens) / r.seconds),
              ",\"peak_mib\":", r.peak_bytes >> 20, '}');
}

Run::Run(RunSettings settings, const RunOptions& options)
    : folder_(options.out, options.resume),
      settings_(completed(std::move(settings), folder_, options.resume)),
      data_(read_data(options)),
      model_(make_model(settings_, data_.tokenizer)) {
  RunSettings& s = settings_;
  const Preset& p = preset(*s.preset);
  const auto steps_per_epoch = static_cast<double>(ceil_div(data_.training->size(), *s.batch * *s.accumulate));
  set_default(s.steps, s.epochs ? convert<Index>(std::ceil(*s.epochs * steps_per_epoch)) : p.steps);
  set_default(s.warmup, std::min(p.warmup, *s.steps / 10));
  s.check();
  set_deterministic(*s.deterministic);

  const TrainOptions training{.schedule = {.peak = *s.lr, .warmup = *s.warmup, .steps = *s.steps},
                              .batch = *s.batch,
                              .accumulate = *s.accumulate,
                              .weight_decay = *s.weight_decay,
                              .clip_norm = *s.clip,
                              .recompute = *s.recompute,
                              .seed = *s.seed};
  trainer_ =
      std::make_unique<Trainer>(model_, data_.training, training, [this, on_step = options.on_step](auto& record) {
        append_to_log(to_json(record));
        if (on_step) on_step(record);
      });
  if (options.resume) {
    // A run that was killed before its first checkpoint starts again; the log loses what came after the last one.
    if (std::error_code ignored; fs::exists(folder_.checkpoint(), ignored))
      trainer_->resume(Checkpoint(folder_.path()));
    saved_step_ = trainer_->steps_taken();
    std::string lines;
    for (const StepRecord& record : trainer_->log()) lines += to_json(record) + '\n';
    write_file(folder_.log(), lines);
  }
  if (!s.data && !has_own_text(folder_, options)) write_file(folder_.default_text(), options.default_text);
  s.save(folder_.settings());
}

Run::Data Run::read_data(const RunOptions& options) {
  RunSettings& s = settings_;
  Data data{.tokenizer = choose_tokenizer(s, folder_, options.resume)};
  const auto read = [&](std::string& path) {
    const Corpus corpus = read_corpus(path);
    data.skipped.insert(data.skipped.end(), corpus.skipped.begin(), corpus.skipped.end());
    path = fs::absolute(path).string();  // for resuming from another folder
    return tokenize(corpus.documents, *data.tokenizer);
  };
  const auto require_same = [](std::optional<std::uint64_t>& saved, std::span<const Token> tokens, const auto& what) {
    const std::uint64_t hash = fingerprint(tokens);
    require<InputError>(saved.value_or(hash) == hash, what, " differs from the text that the run began with");
    saved = hash;
  };

  const bool kept = has_own_text(folder_, options);
  const std::string source = s.data.value_or(kept ? folder_.default_text().string() : "the built-in text");
  std::vector<Token> training =
      s.data ? read(*s.data)
             : tokenize(std::array{kept ? read_file(source) : std::string(options.default_text)}, *data.tokenizer);
  require_same(s.data_hash, training, text("--data: ", source));
  const Index total = std::ssize(training) - 1;
  require<InputError>(total >= *s.seq_len, source, ": the text is too short: it has ", total,
                      " tokens, and one row takes ", *s.seq_len, "\n  give more text, or a smaller --seq-len");

  std::vector<Token> validation;
  if (const std::optional<double> share = s.val ? as_number(*s.val) : default_val_share) {
    require<InputError>(*share >= 0 && *share < 1, "--val must be a file, or a fraction from 0 up to 1; got ", *share);
    auto held = static_cast<Index>(*share * static_cast<double>(total));
    if (!s.val) held = std::min(held, default_val_rows * *s.seq_len);
    validation.assign(training.end() - held - 1, training.end());
    training.resize(training.size() - held);
  } else {
    validation = read(*s.val);
  }
  require_same(s.val_hash, validation, "--val: the held-out text");

  data.tokens = std::ssize(training) - 1;
  data.training = std::make_shared<TextDataset>(std::move(training), *s.seq_len);
  data.validation = std::make_shared<TextDataset>(std::move(validation), *s.seq_len);
  return data;
}

void Run::train(const std::function<bool()>& stop) {
  const Index every = *settings_.save_every;
  try {
    while (!trainer_->finished() && !(stop && stop())) {
      trainer_->step();
      if (every > 0 && trainer_->steps_taken() % every == 0) save();
    }
    save();
  } catch (Error& error) {
    if (saved_step_ > 0) error.wrap("", text("\n  ", folder_.checkpoint().string(), " still holds step ", saved_step_));
    throw;
  }
}

void Run::save() {
  if (saved_step_ == trainer_->steps_taken()) return;
  trainer_->save(folder_.checkpoint());
  saved_step_ = trainer_->steps_taken();
  write_curve();
}

std::optional<Evaluation> Run::validate() {
  if (data_.validation->size() == 0) return std::nullopt;
  const Evaluation result = evaluate(model_.decoder, *data_.validation, *settings_.batch);
  append_to_log(text("{\"val_loss\":", json_number(result.loss), ",\"val_tokens\":", result.tokens, '}'));
  write_curve(result.loss);
  return result;
}

void Run::write_curve(std::optional<double> val_loss) const {
  const fs::path data = settings_.data.value_or("the built-in text");
  const fs::path name = data.has_filename() ? data.filename() : data.parent_path().filename();
  write_file(folder_.curve(), loss_curve(text(*settings_.preset, " on ", name.string()), trainer_->log(), val_loss));
}

void Run::append_to_log(const std::string& line) {
  if (!log_.is_open()) log_.open(folder_.log(), std::ios::app);
  log_ << line << '\n' << std::flush;
  if (!log_) fail(folder_.log().string(), ": cannot write it: ", std::generic_category().message(errno));
}

}  // namespace pb::lm
// NOLINTEND(bugprone-unchecked-optional-access)
