{-# OPTIONS --cubical --safe #-}
-- Bounds on what each output of a map may read, and why they can be worked out one operator at a time.
module Dependency where

open import Prelude

private variable
  A B C P Q O : Type

-- A tensor is a value at each place. A bound says which input places an output place may read.
Bound : Type → Type → Type₁
Bound P Q = Q → P → Type

-- Two inputs that agree wherever an output may read give it the same value.
Reads : ((P → A) → Q → B) → Bound P Q → Type
Reads {P = P} {A = A} {Q = Q} f R =
  (x y : P → A) (j : Q) → ((i : P) → R j i → x i ≡ y i) → f x j ≡ f y j

_then_ : Bound P Q → Bound Q O → Bound P O
_then_ {Q = Q} R S k i = Σ Q λ j → S k j × R j i

compose : {f : (P → A) → Q → B} {g : (Q → B) → O → C} {R : Bound P Q} {S : Bound Q O}
  → Reads f R → Reads g S → Reads (λ x → g (f x)) (R then S)
compose {f = f} first second x y k agree =
  second (f x) (f y) k λ j s → first x y j λ i r → agree i (j , s , r)

-- A larger bound is still a bound, so a set of labels may be rounded up to a range.
widen : {f : (P → A) → Q → B} {R S : Bound P Q}
  → ((j : Q) (i : P) → R j i → S j i) → Reads f R → Reads f S
widen larger reads x y j agree = reads x y j λ i r → agree i (larger j i r)

-- What an operator without a rule is given.
everything : (f : (P → A) → Q → B) → Reads f (λ _ _ → ⊤)
everything f x y j agree k = f (λ i → agree i tt k) j

pair : {f : (P → A) → Q → B} {g : (P → A) → Q → C} {R : Bound P Q}
  → Reads f R → Reads g R → Reads {B = B × C} (λ x j → f x j , g x j) R
pair first second x y j agree k = first x y j agree k , second x y j agree k

-- Causal maps of sequences

_≤_ : Nat → Nat → Type
zero ≤ _ = ⊤
suc _ ≤ zero = ⊥
suc m ≤ suc n = m ≤ n

≤-refl : (n : Nat) → n ≤ n
≤-refl zero = tt
≤-refl (suc n) = ≤-refl n

≤-trans : (l m n : Nat) → l ≤ m → m ≤ n → l ≤ n
≤-trans zero _ _ _ _ = tt
≤-trans (suc l) zero _ () _
≤-trans (suc l) (suc m) zero _ ()
≤-trans (suc l) (suc m) (suc n) p q = ≤-trans l m n p q

data Order (s t : Nat) : Type where
  past : s ≤ t → Order s t
  future : ¬ s ≤ t → Order s t

order : (s t : Nat) → Order s t
order zero _ = past tt
order (suc s) zero = future λ ()
order (suc s) (suc t) with order s t
... | past p = past p
... | future p = future p

Causal : ((Nat → A) → Nat → B) → Type
Causal f = Reads f λ t s → s ≤ t

causal-pointwise : (h : A → B) → Causal λ x t → h (x t)
causal-pointwise h x y t agree = cong h (agree t (≤-refl t))

causal-compose : {f : (Nat → A) → Nat → B} {g : (Nat → B) → Nat → C}
  → Causal f → Causal g → Causal λ x → g (f x)
causal-compose {f = f} {g = g} first second =
  widen {f = λ x → g (f x)} (λ t s (m , later , earlier) → ≤-trans s m t earlier later)
    (compose {f = f} {g = g} first second)

causal-pair : {f : (Nat → A) → Nat → B} {g : (Nat → A) → Nat → C}
  → Causal f → Causal g → Causal {B = B × C} λ x t → f x t , g x t
causal-pair {f = f} {g = g} = pair {f = f} {g = g}

-- Attention: a sum over all n positions, later ones too, of a weight times a value. Of the arithmetic it
-- needs only that zero absorbs a product. Addition need not be associative, and in floating point it is not.
module Mixing {V : Type} (nothing : V) (add times : V → V → V)
  (absorbs : (v : V) → times nothing v ≡ nothing) where

  sum : Nat → (Nat → V) → V
  sum zero _ = nothing
  sum (suc n) term = add (sum n term) (term n)

  mix : Nat → ((Nat → A) → Nat → Nat → V) → ((Nat → A) → Nat → V) → (Nat → A) → Nat → V
  mix n weight value x t = sum n λ s → times (weight x t s) (value x s)

  causal-mix : (n : Nat) (weight : (Nat → A) → Nat → Nat → V) (value : (Nat → A) → Nat → V)
    → ((x : Nat → A) (t s : Nat) → ¬ s ≤ t → weight x t s ≡ nothing)
    → Causal weight → Causal value → Causal (mix n weight value)
  causal-mix n weight value masked rows values x y t agree k = sum n λ s → term s (order s t) k
    where
    hidden : (z : Nat → _) (s : Nat) → ¬ s ≤ t → times (weight z t s) (value z s) ≡ nothing
    hidden z s later = cong (λ w → times w (value z s)) (masked z t s later) ∙ absorbs (value z s)

    term : (s : Nat) → Order s t → times (weight x t s) (value x s) ≡ times (weight y t s) (value y s)
    term s (past p) i = times (rows x y t agree i s) (values x y s (λ r q → agree r (≤-trans r s t q p)) i)
    term s (future p) = hidden x s p ∙ sym (hidden y s p)

-- Every length at once

-- A model has a map for each length. It is causal if each is, and stable if they also agree with one another:
-- that no size reaches a value is the second half of the laws about padding and about batches.
Family : Type → Type → Type
Family A B = (n : Nat) → (Nat → A) → Nat → B

CausalAtEveryLength : Family A B → Type
CausalAtEveryLength f = (n : Nat) → Causal (f n)

Stable : Family A B → Type
Stable {A = A} f = (m n : Nat) (x y : Nat → A) (t : Nat) → suc t ≤ m → suc t ≤ n
  → ((s : Nat) → s ≤ t → x s ≡ y s) → f m x t ≡ f n y t

family-compose : {f : Family A B} {g : Family B C}
  → CausalAtEveryLength f → CausalAtEveryLength g → CausalAtEveryLength λ n x → g n (f n x)
family-compose {f = f} {g = g} first second n = causal-compose {f = f n} {g = g n} (first n) (second n)

stable-compose : {f : Family A B} {g : Family B C} → Stable f → Stable g → Stable λ n x → g n (f n x)
stable-compose {f = f} first second m n x y t short long agree =
  second m n (f m x) (f n y) t short long λ s p →
    first m n x y s (≤-trans (suc s) (suc t) m p short) (≤-trans (suc s) (suc t) n p long)
      λ r q → agree r (≤-trans r s t q p)

-- Python's branch on a length splits the lengths into regions. Each way need be causal only in its own.
branch : (Nat → Bool) → Family A B → Family A B → Family A B
branch test one other n with test n
... | true = one n
... | false = other n

regions-cover : (test : Nat → Bool) (one other : Family A B)
  → ((n : Nat) → test n ≡ true → Causal (one n)) → ((n : Nat) → test n ≡ false → Causal (other n))
  → CausalAtEveryLength (branch test one other)
regions-cover test one other here there n with test n | here n | there n
... | true | proof | _ = proof refl
... | false | _ | proof = proof refl

-- Putting the law in the place of a formula

-- The prover compares two runs. It keeps a formula that holds wherever they may differ.
Within : (Q → B) → (Q → B) → (Q → Type) → Type
Within {Q = Q} u v D = (j : Q) → ¬ D j → u j ≡ v j

-- An operator's results may differ only where they read something that may.
through : {g : (P → A) → Q → B} {R : Bound P Q} {u v : P → A} {D : P → Type}
  → Reads g R → Within u v D → Within (g u) (g v) λ j → Σ P λ i → R j i × D i
through {u = u} {v = v} reads within j clear = reads u v j λ i r → within i λ d → clear (i , r , d)

-- What the solver shows is that the formula never holds without the law. The law may then stand for it.
summarise : {u v : Q → B} {D L : Q → Type}
  → ((j : Q) → ¬ (D j × (¬ L j))) → Within u v D → Within u v L
summarise refuted within j lawful = within j λ d → refuted j (d , lawful)

-- So a layer is followed with the law alone in hand, and any number of layers cost the same each.
layer : {g : (Q → B) → Q → B} {R : Bound Q Q} {u v : Q → B} {L : Q → Type}
  → Reads g R → ((j : Q) → ¬ ((Σ Q λ i → R j i × L i) × (¬ L j)))
  → Within u v L → Within (g u) (g v) L
layer {g = g} reads refuted within = summarise refuted (through {g = g} reads within)

-- Neither notion is empty: a running sum is causal by masked mixing, and a look ahead is not causal.

open Mixing 0 _+_ _*_ (λ _ → refl)

lower : {s t : Nat} → Order s t → Nat
lower (past _) = 1
lower (future _) = 0

running-sum : Nat → (Nat → Nat) → Nat → Nat
running-sum n = mix n (λ _ t s → lower (order s t)) (λ x → x)

running-sum-computes : running-sum 5 suc 2 ≡ 6
running-sum-computes = refl

running-sum-causal : (n : Nat) → Causal (running-sum n)
running-sum-causal n =
  causal-mix n _ _ (λ _ t s → masked (order s t)) (λ _ _ _ _ → refl) (causal-pointwise λ v → v)
  where
  masked : {s t : Nat} (o : Order s t) → ¬ s ≤ t → lower o ≡ 0
  masked (past p) later = absurd (later p)
  masked (future _) _ = refl

running-sums-causal : CausalAtEveryLength running-sum
running-sums-causal = running-sum-causal

-- A map that returns its length is causal at each one, and is not stable.
length-leaks : ¬ Stable {A = Bool} λ n _ _ → n == 1
length-leaks stable = true≢false (stable 1 2 (λ _ → true) (λ _ → true) 0 tt tt λ _ _ → refl)

look-ahead-leaks : ¬ Causal {A = Bool} λ x t → x (suc t)
look-ahead-leaks causal = true≢false (causal (λ _ → true) first-only 0 agree)
  where
  first-only : Nat → Bool
  first-only zero = true
  first-only (suc _) = false

  agree : (s : Nat) → s ≤ 0 → true ≡ first-only s
  agree zero _ = refl
  agree (suc _) ()
