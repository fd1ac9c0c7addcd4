"""aiotensor's RPC beside its peers. Run: python -m benchmarks.rpc --help"""
