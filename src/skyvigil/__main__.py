from skyvigil.cli.main import run

# Spawned training processes import this module again.
if __name__ == "__main__":
    run()
