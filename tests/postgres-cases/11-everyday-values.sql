-- The types that applications mostly use, with values that every sink holds as they are.
CREATE TYPE size AS ENUM ('small', 'large');
CREATE TABLE keyed (id int PRIMARY KEY, b boolean, small smallint, big bigint, single real, f float8, exact numeric(12, 2), free numeric,
  padded char(4), short varchar(9), long text, raw bytea, day date, clock time, short_clock time(3), moment timestamp, short_moment timestamp(3),
  instant timestamptz, span interval, u uuid, doc json, tree jsonb, size size, tags text[], numbers int[], host inet, during int4range);
INSERT INTO keyed VALUES
  (1, true, -7, 9007199254740993, 1.5, 0.1, -12.30, 1.250, 'ab', 'é😀', E'two\nlines', '\x00ff', '1969-12-31', '23:59:59.000001', '11:02:03.5', '2024-02-29 12:00:00.123456',
   '2024-02-29 12:00:00.5', '2024-03-31 01:30:00.000001+02', '1 day 02:00', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '{"b":1, "a":2}', '{"b":1, "a":[2.5]}', 'large',
   '{"a,b",NULL}', '{1,2}', '10.0.0.1', '[1,5)');
INSERT INTO keyed (id) VALUES (2);
CREATE TABLE whole (LIKE keyed INCLUDING ALL); ALTER TABLE whole REPLICA IDENTITY FULL; INSERT INTO whole TABLE keyed;
-- @changes
CREATE TEMPORARY TABLE again AS TABLE keyed; UPDATE again SET id = id + 10; INSERT INTO keyed TABLE again;
UPDATE keyed SET b = false WHERE id = 1; UPDATE whole SET b = false WHERE id = 1;
DELETE FROM keyed WHERE id = 11; DELETE FROM whole WHERE id = 1;
