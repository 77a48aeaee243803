"""Trees, forests and boosters as SQL queries and ONNX graphs over the raw columns."""
