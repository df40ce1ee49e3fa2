CREATE EXTENSION citext; CREATE EXTENSION hstore;
CREATE TYPE "Colour" AS ENUM ('it''s', 'a,b', 'NULL', ' ');
CREATE TYPE pair AS (a int, b text);
CREATE TYPE floatrange AS RANGE (subtype = float8);
CREATE DOMAIN code AS varchar(3) NOT NULL DEFAULT 'x';
CREATE DOMAIN inner_code AS code;
CREATE DOMAIN price AS numeric(8, 2);
CREATE DOMAIN numbers AS int[];
CREATE TABLE "Every Type" ("Id" smallint PRIMARY KEY, big bigint, single real, exact numeric(10, 2), wide numeric(60, 20), huge numeric(200, 100),
  padded char(5), short varchar(3), long varchar(100000), one "char", called name, doc json, markup xml, cash money, bits bit(3), more varbit,
  clock time, short_clock time(0), zoned timetz, moment timestamp, short_moment timestamptz(0), day date, months interval year to month,
  host inet, network cidr, mac macaddr, mac8 macaddr8, spot point, edge lseg, straight line, square box, way path, shape polygon, ring circle,
  words tsvector, wanted tsquery, object oid, kind regtype, place pg_lsn, tuple tid, route jsonpath, view pg_snapshot,
  span tstzrange, spans int4multirange, own floatrange, colour "Colour", colours "Colour"[], couple pair, couples pair[],
  coded inner_code, priced price, listed numbers, shifted int[], squares box[], blobs bytea[], blind citext, store hstore);
INSERT INTO "Every Type" VALUES
  (-32768, -9223372036854775808, 1.1754944e-38, -99999999.99, -0.00000000000000000001, 1e-100, 'a', 'é😀"', repeat('long ', 500), 'x', 'pg', '{ "b":1, "b": 1.10 }',
   '<a>1</a>text', '-92233720368547758.08', '101', '', '24:00', '12:00:01', '00:00:00.000001-15:59', '0001-01-01 00:00:00.5 BC', '1900-01-01 00:00:00+05:21:10', '0001-01-01', '-1 year 2 months',
   '10.1.2.3', '10.1.0.0/16', '08:00:2b:01:02:03', '08:00:2b:01:02:03:04:05', '(0.1,-0)', '[(0,0),(1,1)]', '{1,2,3}', '(1,1),(0,0)', '[(0,0),(1,1)]', '((0,0),(1,1),(2,0))', '<(0,0),1e-300>',
   'a:1A ''b c'':2', 'a & !b', 4294967295, 'int4', '16/B374D848', '(1,2)', '$.a[*] ? (@ > 1)', '10:20:12,14',
   '[2024-01-01 00:00+01,infinity)', '{[1,3),[5,7)}', '[0.1,0.30000000000000004]', 'it''s', '{"a,b","NULL",NULL," "}', '(,)', ARRAY[(1, 'x"y')::pair, NULL],
   'abc', 0.10, '{1,NULL}', '[-1:0]={1,2}', '{(1,1),(0,0);(2,2),(1,1)}', '{"\\x00ff"}', 'MiXed', 'a=>1, b=>NULL'),
  (0, NULL, NULL, 0, 1e39, NULL, '', '', '', NULL, NULL, 'null', NULL, NULL, NULL, NULL, '00:00', NULL, NULL, '9999-12-31 23:59:59.999999', NULL, '9999-12-31', NULL,
   NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'empty', '{}', NULL, NULL, '{}', NULL, NULL,
   '', NULL, NULL, NULL, NULL, NULL, NULL, '');
CREATE TABLE extreme (id int PRIMARY KEY, day date, moment timestamp(3), instant timestamptz, exact numeric(10, 2), wide numeric(50, 0), free numeric, single real, doc jsonb);
INSERT INTO extreme VALUES
  (1, '4714-11-24 BC', '4714-11-24 00:00:00.12 BC', '294276-12-31 23:59:59.999999+00', 'NaN', 'NaN', 'Infinity', 'NaN', '[1e100, 0.1234567890123456789012345678901234]'),
  (2, '5874897-12-31', 'infinity', '-infinity', 0, 0, '-Infinity', '-Infinity', '"\u00e9"'),
  (3, 'infinity', '10000-01-01', '0002-12-31 23:59:59+00 BC', 1, 1, repeat('9', 3000)::numeric / 10, '-0', '-0.0');
-- @changes
CREATE TEMPORARY TABLE again AS TABLE "Every Type"; UPDATE again SET "Id" = "Id" + 7; INSERT INTO "Every Type" TABLE again;
INSERT INTO extreme SELECT id + 10, day, moment, instant, exact, wide, free, single, doc FROM extreme;
UPDATE "Every Type" SET big = 1 WHERE "Id" = -32768;
