-- A store as format 1 wrote it. Every later release must open it, so never edit this file.
PRAGMA application_id = 1145849668;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE incidents (
    id TEXT NOT NULL UNIQUE,
    at REAL NOT NULL,
    kind TEXT NOT NULL,
    action TEXT NOT NULL,
    time_to_detect REAL NOT NULL,
    time_to_recover REAL NOT NULL,
    chain TEXT NOT NULL,
    resources TEXT NOT NULL,
    record TEXT NOT NULL
);
INSERT INTO "incidents" VALUES('00000000000000a1',1780315200.0,'deadlock','fallback',0.5,1.0,'["analyst","db","executor","api","analyst"]','["db","api"]','{"kind":"deadlock","chain":["analyst","db","executor","api","analyst"],"victim":"executor","detail":"","parties":[{"name":"analyst","holds":["api"],"waits_for":"db","waited":0.4,"site":"agents.py:41 in work","note":null,"worker":null,"stack":[]},{"name":"executor","holds":["db"],"waits_for":"api","waited":0.4,"site":"agents.py:42 in work","note":null,"worker":null,"stack":[]}],"resources":["db","api"],"reason":"","fix":"take the locks in the same order everywhere.","steps":[{"action":"stopped","at":1780315200.0},{"action":"fallback","at":1780315201.0}],"time_to_detect":0.5,"at":1780315200.0,"run":null,"id":"00000000000000a1","action":"fallback","time_to_recover":1.0}');
INSERT INTO "incidents" VALUES('00000000000000a2',1780315200.0,'stall','reported',300.0,0.0,'["research"]','[]','{"kind":"stall","chain":["research"],"victim":null,"detail":"","parties":[],"resources":[],"reason":"","fix":"","steps":[],"time_to_detect":300.0,"at":1780315200.0,"run":null,"id":"00000000000000a2","action":"reported","time_to_recover":0.0}');
COMMIT;
