// Paged attention: deals a batch out as tasks, each of one KV head for one team of tokens.

// In tokens. Teams shrink until every thread can have a few tasks. Four tokens fill whole tiles for most head counts.
inline int max_team_size(const Engine& engine, const Attention& shape) {
  const int fair_share = int(engine.batch.tokens.size()) * shape.num_kv_heads / (3 * engine.threads.size());
  return std::max(1, std::min(kTeamRows * shape.num_kv_heads / shape.num_heads, round_up(fair_share, 4)));
}

inline void attend_team(Engine& engine, const Op& op, int team, int kv_head, Scratch& scratch) {
  const Batch& batch = engine.batch;
  const int32_t* rows = &batch.order[batch.team_starts[team]];
  if (op.attention.sparse_blocks && batch.tokens[*rows].is_sparse) {  // it is a team of one
    const Token token = with_choice(engine, op, *rows, kv_head);
    const int32_t index = 0;
    return Team(engine, op, {&token, &index, rows, 1, true}, kv_head, scratch).attend();
  }
  const int count = batch.team_starts[team + 1] - batch.team_starts[team];
  const bool is_last = team + 2 == int(batch.team_starts.size());
  Team(engine, op, {batch.tokens.data(), rows, rows, count, is_last}, kv_head, scratch).attend();
}

inline void attend(Engine& engine, const Op& op) {
  engine.batch.form_teams(max_team_size(engine, op.attention));
  const std::vector<int32_t>& starts = engine.batch.team_starts;
  const int num_teams = int(starts.size()) - 1, num_kv_heads = op.attention.num_kv_heads;
  int largest = 0;
  for (int team = 0; team < num_teams; ++team) largest = std::max(largest, starts[team + 1] - starts[team]);
  engine.reserve_scratch(Team::scratch_bytes(op.attention, largest));
  if (op.attention.sparse_blocks) choose_all_blocks(engine, op);
  const int num_announcers = engine.pool.overflow.file >= 0;
  engine.threads.run(num_announcers + num_teams * num_kv_heads, [&](int task, int thread) {
    task -= num_announcers;
    if (task < 0) announce_next_layer(engine, op);
    else attend_team(engine, op, task / num_kv_heads, task % num_kv_heads, engine.scratch[thread]);
  });
}
