"""How other libraries' values travel without pickle: one module for each library.

`table` has the rules that they follow, and loads each when its library's first class is met.
"""
