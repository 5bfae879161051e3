// Reads an overflow that is on disk. Its mapping would keep every page that was read, so a task copies what it is about
// to use into its own memory instead, and the system is told early what that will be.

class Disk {
 public:
  Disk(Engine& engine, const Blocks& blocks)
      : overflow_(engine.pool.overflow), num_in_pool_(blocks.num_in_pool), error_(engine.read_error) {}

  bool is_used() const { return overflow_.file >= 0; }
  bool has(size_t block) const { return is_used() && block >= num_in_pool_; }

  // `mapped` is where the numbers are in the overflow's mapping. An error is raised once the op has ended.
  void read(Bf16* to, const Bf16* mapped, size_t count) const {
    const ssize_t num_bytes = count * sizeof(Bf16);
    ssize_t num_read;
    do num_read = pread(overflow_.file, to, num_bytes, offset_of(mapped));
    while (num_read < 0 && errno == EINTR);
    if (num_read != num_bytes) error_ = num_read < 0 ? errno : EIO;
  }

  // Has the disk begin to read, and does not wait for it.
  void announce([[maybe_unused]] const Bf16* mapped, [[maybe_unused]] size_t count) const {
#ifdef POSIX_FADV_WILLNEED
    posix_fadvise(overflow_.file, offset_of(mapped), count * sizeof(Bf16), POSIX_FADV_WILLNEED);
#endif
  }

 private:
  off_t offset_of(const Bf16* mapped) const { return (mapped - overflow_.data) * sizeof(Bf16); }

  const Overflow overflow_;
  const size_t num_in_pool_;
  std::atomic<int>& error_;
};

// The layer that follows the op's in a block is read from disk while this one is computed. After the last comes the
// first, for the next step. A sparse token's blocks are not known so early.
inline void announce_next_layer(Engine& engine, const Op& op) {
  const Batch& batch = engine.batch;
  const Blocks blocks(engine.pool, batch, op);
  const Disk disk(engine, blocks);
  const ptrdiff_t offset = op.layer_offset / sizeof(Bf16), size = op.attention.num_kv_heads * blocks.head_elements;
  const ptrdiff_t to_next = size_t(offset + 2 * size) <= blocks.block_elements ? size : -offset;
  for (const Token& token : batch.tokens) {
    if (!token.ends_row || (token.is_sparse && op.attention.sparse_blocks)) continue;
    for (int position = 0; position <= token.position; position += blocks.block_size)
      if (const size_t block = blocks.block_at(token.table, position); disk.has(block))
        disk.announce(blocks.head_of(block, 0) + to_next, size);
  }
}
