# The tools that ./dev installs into .tools/ when it finds micromamba, mamba or conda.
name: millrace
channels:
  - conda-forge
  - nodefaults
dependencies:
  - rust=1.96.0
  - rust-std-wasm32-unknown-unknown=1.96.0
  - just
  - mysql-server=8.4
  - mysql-client=8.4
  - python=3.12
  - pip
  - openssl
  - sqlite
  - nodejs=22
