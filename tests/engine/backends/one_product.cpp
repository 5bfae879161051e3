// Runs one product on the portable path, without Python: the op, its panels and its input come on stdin, and its result
// goes to stdout. The exit status says whether the CPU has ARM's dot product.
#include <cstdio>

#include "portable.cpp"

template <class Item>
std::vector<Item> read_array() {
  int64_t num_bytes = 0;
  if (!std::fread(&num_bytes, sizeof num_bytes, 1, stdin)) std::abort();
  std::vector<Item> items(num_bytes / sizeof(Item));
  if (!std::fread(items.data(), num_bytes, 1, stdin)) std::abort();
  return items;
}

int main() {
  using namespace kvbaton;
  Op op = read_array<Op>()[0];
  const auto panels = read_array<char>();
  const auto x = read_array<float>();
  const int num_rows = int(x.size()) / op.x_width;
  std::vector<float> out(num_rows * op.out_width);
  op.panels = panels.data(), op.x = x.data(), op.out = out.data();
  Engine engine(portable_path, 1, nullptr);
  portable_path.execute(engine, op, num_rows);
  std::fwrite(out.data(), sizeof(float), out.size(), stdout);
  return has_dot_product();
}
