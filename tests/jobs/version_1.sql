-- A job as format 1 stores it: one item answered, one failed and one queued.
-- Users have such files, so this one never changes, and every release must open it.
PRAGMA user_version = 1;
CREATE TABLE job (
    seed INTEGER, created REAL, model TEXT, identity TEXT, state TEXT,
    num_lines INTEGER, num_items INTEGER, num_succeeded INTEGER, num_failed INTEGER
);
CREATE TABLE shared (system TEXT, settings BLOB);
CREATE TABLE items (position INTEGER PRIMARY KEY, line INTEGER UNIQUE, id BLOB, chain BLOB, rank BLOB, raw BLOB);
CREATE INDEX items_by_chain ON items (chain);
CREATE TABLE queue (rank BLOB PRIMARY KEY, position INTEGER) WITHOUT ROWID;
CREATE TABLE results (serial INTEGER PRIMARY KEY AUTOINCREMENT, position INTEGER UNIQUE, failed INTEGER, outcome BLOB);

INSERT INTO job VALUES (1000, 1798178400.0, 'org/tiny@abc', 'abc', 'running', 4, 3, 1, 1);
INSERT INTO shared VALUES ('Be brief', CAST('{"max_tokens":2,"ignore_eos":true}' AS BLOB));
INSERT INTO items VALUES
    (0, 1, CAST('"done"' AS BLOB), X'', X'00000000', CAST('{"id": "done", "prompt": "Hello"}' AS BLOB)),
    (1, 3, CAST('null' AS BLOB), X'', X'00000001', CAST('{"prompt": ' AS BLOB)),
    (2, 4, CAST('"left"' AS BLOB), X'', X'00000002', CAST('{"id": "left", "prompt": "Bye"}' AS BLOB));
INSERT INTO queue VALUES (X'00000002', 2);
INSERT INTO results VALUES
    (1, 1, 1, CAST('{"message":"the line is not one whole JSON value: Input data was truncated",
        "type":"invalid_request_error","param":null,"code":"RequestError"}' AS BLOB)),
    (2, 0, 0, CAST('{"id":"chatcmpl-5d0c6f1e9a7b4c2d8e3f0a1b","created":1798178401,"model":"org/tiny",
        "object":"chat.completion",
        "choices":[{"index":0,"logprobs":null,"finish_reason":"length","message":{"role":"assistant","content":"Hi"}}],
        "usage":{"prompt_tokens":40,"completion_tokens":2,"total_tokens":42,"prompt_tokens_details":{"cached_tokens":0}},
        "kvbaton":{"prefill_worker":0,"decode_worker":1,"link":"shm","blocks_moved":3,
            "queue_ms":1.0,"prefill_ms":2.0,"handoff_ms":3.0}}' AS BLOB));
