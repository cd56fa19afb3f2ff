{-# OPTIONS --cubical --safe #-}
-- Two circles that share a point. Going round them in the other order is another loop.
module WedgeOfCircles where

open import Prelude
open import Covers
open import Words

data Wedge : Type where
  base : Wedge
  a b : base ≡ base

Sheets : Wedge → Type
Sheets base = Three
Sheets (a i) = swapping₁₂ i
Sheets (b i) = swapping₂₃ i

-- As paths in the space.
ab≢ba : ¬ a ∙ b ≡ b ∙ a
ab≢ba p = true≢false λ i → isFirst (subst Sheets (p i) second)

-- As elements of the free group.
αβ≉βα : ¬ Equal Free (go α ∷ go β ∷ []) (go β ∷ go α ∷ [])
αβ≉βα p = true≢false (cong isFirst (Action.alike act undoes (λ ()) p third))
  where
  act : Letter Two → Three → Three
  act (go α) = swap₁₂
  act (back α) = swap₁₂
  act _ = swap₂₃

  undoes : ∀ x s → act x (act (inverse x) s) ≡ s
  undoes (go α) = twice₁₂
  undoes (back α) = twice₁₂
  undoes (go β) = twice₂₃
  undoes (back β) = twice₂₃

-- The normal form cancels every letter that meets its inverse.
prepend : Letter Two → Word Two → Word Two
prepend (go α) (back α ∷ w) = w
prepend (back α) (go α ∷ w) = w
prepend (go β) (back β ∷ w) = w
prepend (back β) (go β ∷ w) = w
prepend x w = x ∷ w

normal : Word Two → Word Two
normal = foldr prepend []
