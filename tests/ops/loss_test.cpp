#include <pullback/pullback.h>

#include "testing.h"

using namespace pb;

DEVICE_TEST_CASE("mse_loss is a mean in at least fp32, and never broadcasts") {
  const Tensor x = to(tensor({1.0F, 2.0F, 300.0F, 4.0F}, device), DType::bf16), zero = zeros({4}, x.options());
  CHECK(mse_loss(x, zero).dtype() == DType::fp32);
  CHECK(mse_loss(x, zero).item() == 90021.0 / 4);
  CHECK(mse_loss(x, tensor({0, 2, 301, 6}, device)).item() == 1.5);
  CHECK_ERROR(mse_loss(unsqueeze(x, 1), zero), "mse_loss", "targets must have shape");
  CHECK_ERROR(mse_loss(x, {}), "mse_loss", "targets is missing");
}

DEVICE_TEST_CASE("bce_with_logits is right at 0 and at huge logits") {
  const Tensor x = tensor({0.0F, 0.0F, 1e4F, 1e4F, -1e4F, -1e4F, 0.0F, 0.0F}, device).set_wants_grad();
  Tape tape;
  const Tensor loss = bce_with_logits(x, tensor({0, 1, 0, 1, 0, 1, 1, 1}, device) == 1);
  CHECK(loss.item() == doctest::Approx((2e4 + 4 * std::log(2)) / 8).epsilon(1e-6));
  CHECK((8 * tape.backward(loss)[x]).to_vector() == std::vector{0.5, -0.5, 1.0, 0.0, 0.0, -1.0, -0.5, -0.5});
  const double tiny = bce_with_logits(tensor({30.0F}, device), tensor({1.0F}, device)).item();
  CHECK(tiny / std::exp(-30) == doctest::Approx(1));
}

DEVICE_TEST_CASE("Huber's loss is quadratic within delta and linear beyond") {
  const Tensor predictions = tensor({1.5F, -3.0F}, device), targets = tensor({1, 1}, device);
  CHECK(huber(predictions, targets).to_vector() == std::vector{0.125, 3.5});
  CHECK(huber_loss(predictions, targets, 2).item() == (0.125 + 6) / 2);
  CHECK(huber_loss(to(predictions, DType::bf16), targets).dtype() == DType::fp32);
}

DEVICE_TEST_CASE("the KL loss is the mean divergence of the rows, and a target of 0 adds nothing") {
  const Tensor log_probs = log(reshape(tensor({0.25F, 0.75F, 0.0F, 1.0F}, device), {2, 2})).set_wants_grad();
  const Tensor targets = reshape(tensor({0.5F, 0.5F, 0.0F, 1.0F}, device), {2, 2});
  Tape tape;
  const Tensor loss = kl_div_loss(log_probs, targets);
  CHECK(loss.item() == doctest::Approx(std::log(4.0 / 3) / 4).epsilon(1e-6));
  CHECK(tape.backward(loss)[log_probs].to_vector() == std::vector{-0.25, -0.25, 0.0, -0.5});
}
