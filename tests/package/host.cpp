// Knows nothing of pullback, which reaches it through a static library.
#include <cstdio>
#include <exception>

void use_pullback();

int main() {
  try {
    use_pullback();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "host: %s\n", error.what());
    return 1;
  }
}
