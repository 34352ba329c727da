"""The models as functions of weights and inputs. Arithmetic only: nothing here moves weights."""
