#include <pullback/pullback.h>

#include "testing.h"

using namespace pb;
using Values = std::vector<double>;

DEVICE_TEST_CASE("views, concat, split and pad put each element in its place") {
  const Tensor x = reshape(tensor({0, 1, 2, 3, 4, 5}, device), {2, -1});
  CHECK(transpose(x).to_vector() == Values{0, 3, 1, 4, 2, 5});
  CHECK(text(permute(unsqueeze(x, -1), {1, 2, 0})) == "int32[3, 1, 2]");
  CHECK(squeeze(slice(x, 0, -1, 99), 0).to_vector() == Values{3, 4, 5});
  CHECK(slice(x, 1, 0, 3, 2).to_vector() == Values{0, 2, 3, 5});
  CHECK(broadcast_to(slice(x, 1, 1, 2), {2, 2}).to_vector() == Values{1, 1, 4, 4});
  CHECK(pad(x, 1, 1, 0, 9).to_vector() == Values{9, 0, 1, 2, 9, 3, 4, 5});

  const std::vector<Tensor> parts = split(x, {1, 2}, 1);
  CHECK(&parts[1].storage() == &x.storage());
  CHECK(concat({parts[1], parts[0]}, 1).to_vector() == Values{1, 2, 0, 4, 5, 3});
  CHECK_ERROR(squeeze(x, 0), "squeeze", "must have size 1");
  CHECK_ERROR(transpose(x, 0, 2), "transpose: axis 2");
}
