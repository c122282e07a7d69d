"""Writes five clinics' tables and one of new patients, to stand in for your own.

The rows are the diabetes data of Efron, Hastie, Johnstone and Tibshirani, which ships with scikit-learn. The clinics,
the ids, the gaps and the names of the two sexes are made up.
"""

import numpy as np
from sklearn.datasets import load_diabetes

random = np.random.default_rng(0)
table = load_diabetes(as_frame=True, scaled=False).frame.sample(frac=1, random_state=0)
table.insert(0, "patient_id", table.index + 1000)
table["sex"] = table["sex"].map({1: "female", 2: "male"})
table["bmi"] = table["bmi"].mask(random.random(len(table)) < 0.05)
table["outlook"] = np.where(table.pop("target") > 140, "Worse", "Stable")

table[:82].drop(columns="outlook").to_csv("new.csv", index=False)
table = table[82:]
# Clinic 0 sees mostly stable patients, and clinic 4 mostly the others.
clinic = np.where(
    table["outlook"] == "Worse",
    random.choice(5, len(table), p=[0.12, 0.16, 0.2, 0.24, 0.28]),
    random.choice(5, len(table), p=[0.28, 0.24, 0.2, 0.16, 0.12]),
)
for number, rows in table.groupby(clinic):
    rows[random.permutation(rows.columns) if number else rows.columns].to_csv(f"clinic-{number}.csv", index=False)
