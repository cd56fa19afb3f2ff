{-# OPTIONS --cubical --safe #-}
-- The schema of Theorem 4.1: a decoder that mixes across segments is no functor.
module NonCompositionality where

open import Prelude
open import TransportCoherence

-- As much of the second list as the first is long.
cutTo : {A : Type} → List A → List A → List A
cutTo (_ ∷ xs) (y ∷ ys) = y ∷ cutTo xs ys
cutTo _ _ = []

cutTo-++ : {A : Type} (xs ys : List A) → cutTo xs (xs ++ ys) ≡ xs
cutTo-++ [] ys = refl
cutTo-++ (x ∷ xs) ys = cong (x ∷_) (cutTo-++ xs ys)

module _ {Token Point : Type} (D : List Token → List Point) where

  Functorial : Type
  Functorial = ∀ u v → D (u ++ v) ≡ D u ++ D v

  -- Some word's own segment of the output changes with what follows it.
  record Mixing : Type where
    constructor mixing
    field
      u v v′ : List Token
      differs : ¬ cutTo (D u) (D (u ++ v)) ≡ cutTo (D u) (D (u ++ v′))

  mixing-is-not-functorial : Mixing → ¬ Functorial
  mixing-is-not-functorial (mixing u v v′ differs) composes = differs (own v ∙ sym (own v′))
    where
    own : ∀ w → cutTo (D u) (D (u ++ w)) ≡ D u
    own w = cong (cutTo (D u)) (composes u w) ∙ cutTo-++ (D u) (D w)

-- Each hypothesis has an inhabitant. Every transport decoder is functorial.
transport-is-functorial : {Token Point : Type} (loop : Token → List Point) → Functorial (decode loop)
transport-is-functorial = composition

-- And attention over the natural numbers mixes at every choice of scores, because its weights are positive.
attention : (score : Nat → Nat → Nat) → List Nat → List Nat
attention score w = map (λ query → foldr (λ value sum → value * suc (score query value) + sum) 0 w) w

attention-mixes : ∀ score → Mixing (attention score)
attention-mixes score =
  mixing (0 ∷ []) (0 ∷ []) (1 ∷ []) λ p → true≢false λ i → entry 0 (p i) 0 == 0

attention-is-not-functorial : ∀ score → ¬ Functorial (attention score)
attention-is-not-functorial score = mixing-is-not-functorial (attention score) (attention-mixes score)
