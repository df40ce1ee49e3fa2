source:
  type: mysql
  hostname: 127.0.0.1
  port: ${SOURCE_PORT}
  username: root
  password: ""
  tables: shop_[0-9]+.orders, crm.\.*
  scan.startup.mode: snapshot

transform:
  - source-table: crm.people
    component: ../../target/guests/mask.wasm
    config: { columns: [email, phone], key: "${MASK_KEY}" }

route:
  - source-table: shop_[0-9]+.orders
    sink-table: dw.orders
    shard-column: shard
  - source-table: crm.visits
    component: ../../target/guests/route_by_column.wasm
    config: { column: region, tables: { eu: dw.visits_eu }, default: dw.visits }

sink:
  - type: sqlite
    path: out/shop.db
  - type: parquet
    path: out/lake

pipeline:
  name: demo
  parallelism: 2
