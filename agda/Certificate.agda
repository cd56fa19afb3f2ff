{-# OPTIONS --cubical --safe #-}
-- A finite relation between a model's states and a group's elements that proves it right on every word.
module Certificate where

open import Prelude

-- The certificate theorem, for any relation.
module _ {Token State Element : Type} (step : State → Token → State) (times : Element → Token → Element)
  (answer : State → Element) (R : State → Element → Type)
  (kept : ∀ {s g} t → R s g → R (step s t) (times g t)) (right : ∀ {s g} → R s g → answer s ≡ g) where

  right-on-every-word : ∀ {s g} → R s g → ∀ word → answer (foldl step s word) ≡ foldl times g word
  right-on-every-word start [] = right start
  right-on-every-word start (t ∷ word) = right-on-every-word (kept t start) word

-- The group's side: permutations in one-line notation. In a product, the right one is applied first.
Permutation : Type
Permutation = List Nat

_∘_ : Permutation → Permutation → Permutation
g ∘ h = map (entry 0 g) h

_=ᴾ_ : Permutation → Permutation → Bool
[] =ᴾ [] = true
(x ∷ g) =ᴾ (y ∷ h) = (x == y) && (g =ᴾ h)
_ =ᴾ _ = false

same-number : ∀ m n → True (m == n) → m ≡ n
same-number zero zero _ = refl
same-number (suc m) (suc n) holds = cong suc (same-number m n holds)

same-permutation : ∀ g h → True (g =ᴾ h) → g ≡ h
same-permutation [] [] _ = refl
same-permutation (x ∷ g) (y ∷ h) holds i =
  same-number x y (fst (both (x == y) holds)) i ∷ same-permutation g h (snd (both (x == y) holds)) i

Pair : Type
Pair = Nat × Permutation

among : List Pair → Pair → Bool
among [] _ = false
among ((s , g) ∷ pairs) (t , h) with (s == t) && (g =ᴾ h)
... | true = true
... | false = among pairs (t , h)

every : (Pair → Bool) → List Pair → Bool
every test = foldr (λ pair rest → test pair && rest) true

every-among : ∀ test pairs pair → True (every test pairs) → True (among pairs pair) → True (test pair)
every-among test ((s , g) ∷ pairs) (t , h) all found
  with (s == t) && (g =ᴾ h) | both (s == t) {g =ᴾ h} | both (test (s , g)) all
... | true | parts | (here , _) =
  subst True (λ i → test (same-number s t (fst (parts tt)) i , same-permutation g h (snd (parts tt)) i)) here
... | false | _ | (_ , rest) = every-among test pairs (t , h) rest found

below : Nat → (Nat → Bool) → Bool
below zero test = true
below (suc n) test = test 0 && below n (λ t → test (suc t))

below-each : ∀ n test t → True (below n test) → True (t < n) → True (test t)
below-each (suc n) test zero all _ = fst (both (test 0) all)
below-each (suc n) test (suc t) all small = below-each n _ t (snd (both (test 0) all)) small

-- A model that is a table of labels, against a group that is given without it.
module Checked
  (identity : Permutation) (letters : List Permutation) (meanings : List Permutation)
  (start : Nat) (table : List (List Nat)) (pairs : List Pair) where

  vocabulary : Nat
  vocabulary = foldr (λ _ → suc) 0 letters

  Token : Type
  Token = Σ Nat λ t → True (t < vocabulary)

  next : Nat → Nat → Nat
  next state = entry 0 (entry [] table state)

  model : List Token → Nat
  model = foldl (λ state t → next state (fst t)) start

  product : List Token → Permutation
  product = foldl (λ g t → g ∘ entry [] letters (fst t)) identity

  meaning : Nat → Permutation
  meaning = entry [] meanings

  stays : Pair → Nat → Bool
  stays (s , g) t = among pairs (next s t , g ∘ entry [] letters t)

  sound : Pair → Bool
  sound (s , g) = (meaning s =ᴾ g) && below vocabulary (stays (s , g))

  valid : Bool
  valid = among pairs (start , identity) && every sound pairs

  correct : True valid → ∀ word → meaning (model word) ≡ product word
  correct accepted = right-on-every-word _ _ meaning (λ s g → True (among pairs (s , g)))
    (λ {s} {g} (t , small) found → below-each vocabulary (stays (s , g)) t (snd (facts s g found)) small)
    (λ {s} {g} found → same-permutation (meaning s) g (fst (facts s g found)))
    (fst parts)
    where
    parts = both (among pairs (start , identity)) accepted

    facts : ∀ s g → True (among pairs (s , g)) → True (meaning s =ᴾ g) × True (below vocabulary (stays (s , g)))
    facts s g found = both (meaning s =ᴾ g) (every-among sound pairs (s , g) (snd parts) found)

-- A parity counter is accepted, and one that sticks at 1 is not.
private
  even odd : Permutation
  even = 0 ∷ 1 ∷ []
  odd = 1 ∷ 0 ∷ []

  module Parity (after-odd : Nat) = Checked even (odd ∷ []) (even ∷ odd ∷ []) 0
    ((1 ∷ []) ∷ (after-odd ∷ []) ∷ []) ((0 , even) ∷ (1 , odd) ∷ [])

  accepted : ∀ word → Parity.meaning 0 (Parity.model 0 word) ≡ Parity.product 0 word
  accepted = Parity.correct 0 tt

  rejected : Parity.valid 1 ≡ false
  rejected = refl
