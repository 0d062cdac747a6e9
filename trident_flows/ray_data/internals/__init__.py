"""All that reaches into Ray's private parts. tests/ray_env/test_contract.py checks them."""
