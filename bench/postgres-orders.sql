-- The table of orders.sql for PostgreSQL: 2,000,000 rows of 12 columns, the same on every run.
CREATE TYPE status AS ENUM ('new', 'paid', 'shipped', 'cancelled');
CREATE TABLE orders (
  id          bigint PRIMARY KEY,
  customer_id int NOT NULL,
  status      status NOT NULL,
  quantity    smallint NOT NULL,
  amount      numeric(12, 2) NOT NULL,
  weight      double precision,
  email       varchar(80) NOT NULL,
  phone       varchar(24),
  city        varchar(40) NOT NULL,
  note        varchar(200),
  created_at  timestamp(3) NOT NULL,
  updated_at  timestamptz NOT NULL
);
-- @rows
-- Inserts `thousands` x 1,000 rows after the id `base`, 1,000 to a transaction.
CREATE PROCEDURE add_orders(base bigint, thousands int) LANGUAGE plpgsql AS $$
BEGIN
  FOR turn IN 0 .. thousands - 1 LOOP
    INSERT INTO orders
    SELECT id, h % 200000, (enum_range(NULL::status))[1 + h % 4], 1 + h % 20, (h % 5000000) / 100.0,
           CASE WHEN h % 10 <> 0 THEN (h % 100000) / 37::float8 END,
           'user' || h % 200000 || '@shop' || h % 50 || '.example',
           CASE WHEN h % 7 <> 0 THEN '+1-555-' || lpad((h % 10000000)::text, 7, '0') END,
           (ARRAY['Lisbon', 'München', 'São Paulo', '杭州', 'Nairobi', 'Kraków'])[1 + h % 6],
           CASE WHEN h % 3 <> 0
             THEN 'ref ' || left(encode(sha224(id::text::bytea), 'hex'), 40) || ' leave at door ' || h % 900 END,
           timestamp '2025-01-01' + id * interval '7001000 microseconds',
           timestamptz '2025-01-01 00:00+00' + id * interval '7001013 microseconds'
    FROM generate_series(base + turn * 1000 + 1, base + turn * 1000 + 1000) id, crc32(id::text::bytea) h;
    COMMIT;
  END LOOP;
END $$;

CALL add_orders(0, 2000);
VACUUM (FREEZE, ANALYZE) orders;
-- @changes
-- The backlog of changes.sql: 1,000,000 row changes.
CALL add_orders(2000000, 400);
DO $$
BEGIN
  FOR turn IN 0 .. 499 LOOP
    IF turn < 400 THEN
      UPDATE orders SET status = 'shipped', amount = amount + 1, updated_at = updated_at + interval '24 hours'
      WHERE id > turn * 1000 AND id <= (turn + 1) * 1000;
    ELSE
      DELETE FROM orders WHERE id > turn * 1000 AND id <= (turn + 1) * 1000;
    END IF;
    COMMIT;
  END LOOP;
  FOR turn IN 0 .. 99999 LOOP
    UPDATE orders SET quantity = quantity + 1 WHERE id = 500001 + (turn * 104729::bigint) % 1900000;
    COMMIT;
  END LOOP;
END $$;
VACUUM (ANALYZE) orders;
