PRAGMA application_id = 1299148658;
PRAGMA user_version = 1;
PRAGMA journal_mode = wal;
BEGIN TRANSACTION;
CREATE TABLE rows (
    number INTEGER PRIMARY KEY, digest BLOB NOT NULL, failed INTEGER NOT NULL, outcome TEXT NOT NULL
);
INSERT INTO "rows" VALUES(1,X'9EF087C16EEBDD99CDF6B69F',0,'{"output": "def", "finish_reason": "length", "error": null, "fields": {}, "truncated": false, "new_tokens": 3}');
INSERT INTO "rows" VALUES(2,X'38151E9BDD08CCD8E0C895D1',0,'{"output": null, "finish_reason": "skipped", "error": null, "fields": {}, "truncated": false, "new_tokens": 0}');
INSERT INTO "rows" VALUES(3,X'2000A63F7340095E868B303A',1,'{"output": null, "finish_reason": "error", "error": "context-exceeded: The input has 329 tokens, and the context holds 128. Shorten it, or add --truncate.", "fields": {}, "truncated": false, "new_tokens": 0}');
INSERT INTO "rows" VALUES(4,X'0F12D0C452E78A47DE3A85F6',0,'{"output": "nop", "finish_reason": "length", "error": null, "fields": {}, "truncated": false, "new_tokens": 3}');
CREATE TABLE run (settings TEXT NOT NULL, written INTEGER NOT NULL);
INSERT INTO "run" VALUES('{"prompt": "Continue {text}", "system": "Go on.", "image_column": null, "schema": null, "max_new_tokens": 3, "temperature": null, "seed": 7, "truncate": false, "parameters": {}, "model": "6074cf90dabed3fe006417f6dadd5dc8bbaa6e40d75eb032b3317d661297662d", "task": null, "dtype": "float32", "quantize": null, "max_context": 128}',0);
COMMIT;
